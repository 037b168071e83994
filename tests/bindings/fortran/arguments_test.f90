! Wrong arguments to the Fortran module, and what it may do with right ones.
program arguments_test
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: real32, real64
  use mpi_f08
  use lockstep
  implicit none

  type :: cell
    real(real64) :: density, pressure
  end type

  type(lockstep_team) :: team
  integer :: rank, ranks, stat

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  call team%create(MPI_COMM_WORLD, timeout=60)
  call unusable_arrays_are_refused()
  call one_bad_tensor_fails_on_every_rank()
  call no_element_is_read_on_the_host()
  if (ranks > 1) call a_refusal_on_one_rank_reaches_the_others()
  call numbers_of_the_wrong_type_are_refused()
  call messages_count_from_one()
  call team%destroy()
  call MPI_Finalize()
  if (rank == 0) print "(a)", "passed"

contains

  include "expect.inc"

  subroutine reduce_assumed_size(x)
    real(real32) :: x(2, *)
    call team%allreduce(x, stat=stat)
  end subroutine

  subroutine unusable_arrays_are_refused()
    use, intrinsic :: iso_fortran_env, only: compiler_version
    real(real32), target :: x(4, 3)
    real(real64), pointer :: doubles(:, :)
    real(real32), pointer :: cube(:, :, :)
    real(real32), allocatable :: released(:)
    type(cell), target :: cells(3)
    real(real64), pointer :: densities(:)
    x = 0
    densities => cells%density
    call team%allreduce(lockstep_array(densities), stat=stat)
    call expect_refusal("not contiguous")
    call team%allreduce(x(2, :), stat=stat)
    call expect_refusal("not contiguous")
    call team%allreduce(x(4:1:-1, 1), stat=stat)
    call expect_refusal("not contiguous")
    call team%allreduce(c_loc(x), stat=stat)
    call expect_refusal("bare c_ptr")
    call team%allreduce(cells, stat=stat)
    call expect_refusal("not a real, complex or integer")
    call reduce_assumed_size(x)
    call expect_refusal("assumed size")
    call get_environment_variable("TEST_SANITIZED", status=stat)
    ! A sanitizer stops this mistake before the call, and flang passes an empty array.
    if (stat /= 0 .and. index(compiler_version(), "GCC") > 0) then
      allocate (released(2))
      deallocate (released)
      call team%allreduce(released, stat=stat)
      call expect_refusal("not allocated")
    end if
    call team%allgather(x, x(:, 1), stat=stat)
    call expect_refusal("one `mine` for each rank")
    call team%copy(x(:, 1), x(:, 2:3), stat=stat)
    call expect_refusal("differ in size")
    call lockstep_f_pointer(lockstep_array(x), doubles, stat)
    call expect_refusal("f32 array of rank 2")
    call lockstep_f_pointer(lockstep_array(x), cube, stat)
    call expect(stat /= lockstep_ok .and. .not. associated(cube), "a pointer of another rank")
  end subroutine

  subroutine one_bad_tensor_fails_on_every_rank()
    type(lockstep_replica) :: model
    type(lockstep_tensor) :: tensor
    type(cell), target :: cells(3)
    real(real64), target :: density(3)
    tensor = lockstep_parameter("density", lockstep_array(density))
    if (rank == ranks - 1) tensor = lockstep_parameter("density", lockstep_array(cells%density))
    call model%create(team, [tensor], stat=stat)
    call expect_refusal('tensor "density" is not contiguous')
    tensor = lockstep_parameter("density", lockstep_array(density), lockstep_array(density(:2)))
    call model%create(team, [tensor], stat=stat)
    call expect_refusal("gradient of another size")
    call model%create(team, [lockstep_buffer(repeat("n", 5000), lockstep_f32, [1])], stat=stat)
    call expect(stat == lockstep_error_limit, "a name past the limit")
  end subroutine

  !> To the host, a GPU's memory is like a page that may not be touched. One rank alone has nothing
  !> to send, so only the module could touch it here.
  subroutine no_element_is_read_on_the_host()
    interface
      type(c_ptr) function aligned_alloc(alignment, bytes) bind(c)
        import
        integer(c_size_t), value :: alignment, bytes
      end function
      subroutine release(address) bind(c, name="free")
        import
        type(c_ptr), value :: address
      end subroutine
      integer(c_int) function mprotect(address, bytes, access) bind(c)
        import
        type(c_ptr), value :: address
        integer(c_size_t), value :: bytes
        integer(c_int), value :: access
      end function
    end interface
    integer(c_size_t), parameter :: page_bytes = 65536
    integer(c_int), parameter :: no_access = 0, read_and_write = 3
    type(lockstep_team) :: alone
    type(lockstep_replica) :: model
    type(c_ptr) :: page
    real(real32), pointer :: x(:, :), view(:)
    complex(real64), pointer :: scalar
    page = aligned_alloc(page_bytes, page_bytes)
    call expect(mprotect(page, page_bytes, no_access) == 0, "an untouchable page")
    call c_f_pointer(page, x, [4, 3])
    call c_f_pointer(page, scalar)
    call alone%create(MPI_COMM_SELF)
    call alone%allreduce(x)
    call alone%allreduce(scalar)
    call alone%broadcast(x(:, 2:))
    call alone%allgather(x(:, 2), x(:, 2:2))
    call alone%allreduce(x(1:2, :), stat=stat)
    call expect_refusal("not contiguous")
    call model%create(alone, [lockstep_parameter("x", lockstep_array(x))])
    call lockstep_f_pointer(model%values(1), view)
    call expect(c_associated(c_loc(view), page), "the adopted address")
    call model%destroy()
    call alone%destroy()
    call expect(mprotect(page, page_bytes, read_and_write) == 0, "an ordinary page again")
    call release(page)
  end subroutine

  !> A section of one column has no gaps, and so ranks can differ.
  subroutine a_refusal_on_one_rank_reaches_the_others()
    type(lockstep_team) :: doomed
    real(real32) :: x(4, 2), everyone(2, ranks), total(2)
    integer :: collective, columns
    x = 0
    columns = merge(2, 1, rank == 1)
    do collective = 1, 4
      call doomed%create(MPI_COMM_WORLD, timeout=20)
      if (collective == 1) call doomed%broadcast(x(:2, :columns), stat=stat)
      if (collective == 2) call doomed%allreduce(x(:2, :columns), stat=stat)
      if (collective == 3) call doomed%allgather(x(:2, :columns), everyone, stat=stat)
      if (collective == 4) call doomed%ordered_sum(x(:2, :columns), 2 * rank + 1, total, stat=stat)
      call expect(stat == lockstep_error_mismatch, "the same status on every rank")
      if (rank /= 1) call expect(index(lockstep_last_message(), "refused because") > 0, "theirs")
      if (rank == 1) call expect(index(lockstep_last_message(), "contiguous") > 0, "its own")
      call doomed%destroy()
    end do
  end subroutine

  subroutine numbers_of_the_wrong_type_are_refused()
    type(lockstep_team) :: other
    type(lockstep_replica) :: model
    type(lockstep_optimizer) :: optimizer
    type(lockstep_sampler) :: sampler
    type(lockstep_checkpoints) :: checkpoints
    type(lockstep_checkpoint_file) :: file
    type(lockstep_snapshots) :: snapshots
    type(lockstep_stop) :: stop
    type(lockstep_tensor) :: tensors(1)
    type(lockstep_group) :: never_set
    real(real32) :: x, total
    logical :: published
    x = 0
    tensors = lockstep_parameter("w", lockstep_f32, [1])
    call other%create(MPI_COMM_WORLD, timeout="90s", stat=stat)
    call expect_refusal("`timeout` must be a real or an integer")
    call team%begin_patience(.true., stat)
    call expect_refusal("`seconds`")
    call team%ordered_sum(x, 1.0, total, stat=stat)
    call expect_refusal("`first` must be an integer")
    call sampler%create(team, samples=1e6, batch=100, stat=stat)
    call expect_refusal("`samples` must be an integer")
    call stop%create(team, time_limit="2min", stat=stat)
    call expect_refusal("`time_limit`")
    call checkpoints%create(team, "never made", keep=.true., stat=stat)
    call expect_refusal("`keep`")
    call checkpoints%save(1.5, stat)
    call expect_refusal("`step`")
    call file%read("/arrays/x", x, first=1.0, stat=stat)
    call expect_refusal("`first`")
    call snapshots%publish(1.0, published, stat)
    call expect_refusal("`version`")
    call model%create(team, [lockstep_table("t", lockstep_f32, [2, 2], 1e3)], stat=stat)
    call expect_refusal("`max_rows`")
    call model%create(team, tensors, bucket_bytes="25MiB", stat=stat)
    call expect_refusal("`bucket_bytes`")

    call model%create(team, tensors)
    call optimizer%create(model, lockstep_adam(1e-3, eps=(0, 1)), stat=stat)
    call expect_refusal("`eps`")
    call optimizer%create(model, never_set, stat=stat)
    call expect_refusal("must come from lockstep_sgd")
    call optimizer%create(model, lockstep_sgd(1), clip=.true., stat=stat)
    call expect_refusal("`clip`")
    call optimizer%set_lr("0.1", stat=stat)
    call expect_refusal("`lr`")
    call model%set_weight("1", stat)
    call expect_refusal("`weight`")
    call model%add_loss((1, 0), stat)
    call expect_refusal("`loss`")
    call model%destroy()
  end subroutine

  subroutine messages_count_from_one()
    type(lockstep_replica) :: model
    type(lockstep_optimizer) :: optimizer
    call model%create(team, [lockstep_parameter("w", lockstep_f32, [1])])
    call optimizer%create(model, lockstep_sgd(1, tensors=[merge(2, 1, rank == 0)]), stat=stat)
    call expect(stat /= lockstep_ok, "a bad id on one rank")
    if (rank == 0) call expect_refusal("no tensor 2; ids run from 1 to 1")
    call model%destroy()
  end subroutine
end program
