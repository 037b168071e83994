! The checks of each test program, which has the integers `rank` and `stat`.

subroutine expect(holds, what)
  use, intrinsic :: iso_fortran_env, only: error_unit, int32
  logical, intent(in) :: holds
  character(*), intent(in) :: what
  if (holds) return
  write (error_unit, "(a, i0, 4a)") "FAILED on rank ", rank, ": ", what, &
    "; last message: ", lockstep_last_message()
  call MPI_Abort(MPI_COMM_WORLD, 1_int32)
end subroutine

subroutine expect_refusal(text)
  character(*), intent(in) :: text
  call expect(stat == lockstep_error_invalid_argument, "refusal: " // text)
  call expect(index(lockstep_last_message(), text) > 0, "message: " // text)
end subroutine
