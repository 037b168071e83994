! Usage: fortran-solver-test FOLDER AXIS. It restores a solver's state if the folder has any, with
! the field cut along that axis, checks it, and saves the next step for test_solver.py.
module commit_listener
  use, intrinsic :: iso_c_binding
  implicit none
contains
  !> Stores the step in the integer that `context` points to.
  subroutine note_commit(step, context) bind(c)
    integer(c_int64_t), value :: step
    type(c_ptr), value :: context
    integer(c_int64_t), pointer :: last
    call c_f_pointer(context, last)
    last = step
  end subroutine
end module

program solver_test
  use commit_listener
  use, intrinsic :: iso_fortran_env, only: int16, int64, real32, real64
  use mpi_f08
  use lockstep
  implicit none

  integer, parameter :: global(3) = [50, 47, 4], halo(3) = [2, 2, 0], particles_in_all = 10
  type(lockstep_team) :: team
  type(lockstep_checkpoints) :: checkpoints
  character(1000) :: folder, word
  integer :: rank, ranks, stat, axis, first(3), last(3), i
  real(real64), allocatable, target :: state(:, :, :)
  complex(real32), target :: waves(20)
  real(real32), target :: particles(2, particles_in_all)
  integer(int64), target :: held = 0, committed = -1
  logical, allocatable, target :: wet(:, :, :)
  logical, target :: spun_up = .false.
  logical(int16), target :: short(2) = .false.
  logical(int64), target :: long(2) = .false.
  logical :: restored

  call MPI_Init()
  call get_command_argument(1, folder)
  call get_command_argument(2, word)
  read (word, *) axis
  call team%create(MPI_COMM_WORLD, device=lockstep_device_cpu, timeout=60)
  rank = team%rank()
  ranks = team%size()
  first = 1
  last = global
  first(axis) = global(axis) * rank / ranks + 1
  last(axis) = global(axis) * (rank + 1) / ranks
  allocate (state(first(1) - 2:last(1) + 2, first(2) - 2:last(2) + 2, 4), source=-1d0)
  allocate (wet(first(1):last(1), first(2):last(2), 4), source=.false.)
  waves = 0

  call checkpoints%create(team, folder, keep=1, keep_every=1, interval=1e-9, fresh=axis == 1)
  call mistakes_are_refused()
  call track_everything()
  call checkpoints%restore(restored)
  if (restored) call check_everything()
  call fill_everything()
  call checkpoints%save(checkpoints%step() + 1, score=1.5 - axis)
  call a_bad_step_is_undone()
  call checkpoints%destroy()
  call team%destroy()
  call MPI_Finalize()
  if (rank == 0) print "(a, l1)", "restored ", restored

contains

  include "expect.inc"

  !> This rank's block with its halos, which are -1. Each cell holds its global index, from 0.
  function expected() result(cells)
    real(real64) :: cells(first(1) - 2:last(1) + 2, first(2) - 2:last(2) + 2, 4)
    integer :: x, z, v
    cells = -1
    do concurrent (x=first(1):last(1), z=first(2):last(2), v=1:4)
      cells(x, z, v) = x - 1 + global(1) * (z - 1 + global(2) * (v - 1))
    end do
  end function

  subroutine mistakes_are_refused()
    type :: cell
      real(real64) :: depth
      logical :: wet
    end type
    type(cell), target :: cells(3)
    call checkpoints%track_array("wet", lockstep_array(cells%wet), stat=stat)
    call expect_refusal("not contiguous")
    call checkpoints%track_distributed("state", lockstep_array(state), global, first, stat=stat)
    call expect_refusal("not within the global shape")
    call checkpoints%track_distributed("state", lockstep_array(state), real(global), first, &
        stat=stat)
    call expect_refusal("`global` must be integers")
    call checkpoints%track_distributed("state", lockstep_array(state), global, first, &
        halo(:merge(2, 3, rank == ranks - 1)), stat=stat)
    call expect(stat == lockstep_error_invalid_argument, "one rank's mistake")
    if (rank == ranks - 1) call expect_refusal("`halo` has 2 elements")
  end subroutine

  subroutine track_everything()
    call checkpoints%track_distributed("state", lockstep_array(state), global=global, &
        first=[first(1), first(2), 1], halo=[2, 2, 0])
    call checkpoints%track_distributed("wet", lockstep_array(wet), int(global, int64), first)
    ! The last rank holds all of the waves, in an array that is allocated larger.
    call checkpoints%track_distributed("waves", lockstep_array(waves), [5], [1], halo=[1], &
        count=[merge(5, 0, rank == ranks - 1)])
    call checkpoints%track_rows("particles", lockstep_array(particles), held)
    call checkpoints%track_array("spun_up", lockstep_array(spun_up))
    call checkpoints%track_array("short", lockstep_array(short))
    call checkpoints%track_array("long", lockstep_array(long))
    call checkpoints%set_rank_bytes("generator", "gone")
    call checkpoints%untrack("generator")
    call checkpoints%set_rank_bytes("generator", "")
  end subroutine

  subroutine fill_everything()
    state = expected()
    wet = mod(nint(state(first(1):last(1), first(2):last(2), :)), 3) == 0
    waves(2:6) = [(cmplx(i, -i), i=1, 5)]
    held = merge(particles_in_all, 0, rank == 0)
    particles = reshape([(i, i=0, size(particles) - 1)], shape(particles))
    spun_up = .true.
    short(2) = .true.
    long(1) = .true.
    call checkpoints%set_rank_bytes("generator", repeat(achar(0) // " ", rank + 1))
  end subroutine

  subroutine a_bad_step_is_undone()
    type(lockstep_checkpoint_file) :: best
    integer(int64) :: step
    type(c_funptr) :: callback
    logical :: due
    step = checkpoints%step()
    callback = c_funloc(note_commit)
    call checkpoints%on_commit(callback, c_loc(committed))
    call checkpoints%due(due)
    call expect(due, "due")
    spun_up = .false.
    call checkpoints%save(step + 1, score=-9)
    call checkpoints%rewind(step)
    call expect(spun_up .and. committed == step + 1, "the rewind and the callback")
    call best%create(trim(folder) // "/best")
    call expect(abs(best%score() - (1.5 - axis)) < 1e-9, "the best score")
    call best%destroy()
    call lockstep_rewind_folder(folder, 99, stat)
    call expect_refusal("step 99")
  end subroutine

  subroutine check_everything()
    integer(int64) :: promised
    character(:), allocatable :: generator
    call expect(all(nint(state) == nint(expected())), "the field and its halos")
    call expect(all(wet .eqv. mod(nint(state(first(1):last(1), first(2):last(2), :)), 3) == 0), &
        "the mask")
    call expect(spun_up .and. logical(short(2)) .and. logical(long(1)), "logicals")
    if (rank == ranks - 1) &
        call expect(all(nint(aimag(waves(:7))) == [0, -1, -2, -3, -4, -5, 0]), "the waves")
    call checkpoints%peek_rows("particles", promised)
    call expect(held == promised .and. held == particles_in_all / ranks, "the number of particles")
    call expect(nint(particles(1, 1)) == 2 * held * rank, "the first particle")
    generator = checkpoints%rank_bytes("generator")
    call expect(len(generator) == 2 * (rank + 1), "the length of the bytes")
    call expect(generator == repeat(achar(0) // " ", rank + 1), "the bytes")
  end subroutine
end program
