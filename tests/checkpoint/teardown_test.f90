! Polls a save to its end, and then leaves one that must fail to `destroy`.
program teardown_test
  use mpi_f08
  use lockstep
  implicit none
  type(lockstep_team) :: team
  type(lockstep_checkpoints) :: checkpoints
  real, target :: field(20000) = 0
  logical :: done = .false., exists
  integer :: stat

  call MPI_Init()
  call team%create(MPI_COMM_WORLD)
  call checkpoints%create(team, "run")
  call checkpoints%track_array("field", lockstep_array(field))
  call checkpoints%save(1)
  do while (.not. done)
    call checkpoints%poll(done)
  end do
  inquire (file="run/step-000000001.h5", exist=exists)

  field = real(team%rank())
  call checkpoints%save(2)
  call checkpoints%destroy(stat)
  if (exists .and. stat == lockstep_error_mismatch) print "(2a)", "destroy: ", lockstep_last_message()
  flush (6)
  call team%destroy()
  call MPI_Finalize()
end program
