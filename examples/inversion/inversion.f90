! Full-waveform inversion with its own L-BFGS and line search. Lockstep deals out the shots, sums
! their gradients, and keeps checkpoints.
!
!   mpirun -n 3 inversion ITERATIONS FOLDER
!
! It resumes from FOLDER. The result has the same bits on any number of ranks, resumed or not.
program inversion
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  use lockstep
  use waves
  implicit none

  integer, parameter :: memory = 5
  type(lockstep_team) :: team
  type(lockstep_replica) :: model
  type(lockstep_sampler) :: sampler
  type(lockstep_checkpoints) :: checkpoints
  ! Lockstep keeps the addresses of these, so they must be targets.
  real(real64), target :: medium(nx, nz) = background, shot_gradient(nx, nz)
  real(real64), target, dimension(nx, nz, memory) :: moves = 0, turns = 0  ! Newest first
  integer, target :: iteration = 0, remembered = 0
  real(real64) :: observed(nz, nt, shots), gradient(nx, nz), misfit
  character(4096) :: folder
  integer :: iterations, provided, shot
  logical :: restored, improved

  call read_arguments()
  call MPI_Init_thread(MPI_THREAD_FUNNELED, provided)
  call team%create(MPI_COMM_WORLD, device=lockstep_device_cpu)
  call model%create(team, [lockstep_parameter("medium", lockstep_array(medium), &
                                              gradient=lockstep_array(shot_gradient))], &
                    result=lockstep_sum, reproducible=.true.)
  call sampler%create(team, samples=shots, batch=shots, grain=1, shuffle=.false.)

  call checkpoints%create(team, folder)
  call checkpoints%track(model)
  call checkpoints%track_array("moves", lockstep_array(moves))
  call checkpoints%track_array("turns", lockstep_array(turns))
  call checkpoints%track_array("remembered", lockstep_array(remembered))
  call checkpoints%track_array("iteration", lockstep_array(iteration))
  call checkpoints%restore(restored)
  if (.not. restored) call model%replicate()

  do shot = 1, shots
    observed(:, :, shot) = traces_of(true_medium(), shot)
  end do
  call evaluate()
  call report()
  do while (iteration < iterations)
    call search_line(descent(), improved)
    if (.not. improved) exit
    iteration = iteration + 1
    if (mod(iteration, 5) == 0 .or. iteration == iterations) call checkpoints%save(iteration)
    call report()
  end do

  call checkpoints%wait()
  call checkpoints%destroy()
  call sampler%destroy()
  call model%destroy()
  call team%destroy()
  call MPI_Finalize()

contains

  subroutine read_arguments()
    character(32) :: word
    integer :: unreadable, too_long
    call get_command_argument(1, word)
    read (word, "(i32)", iostat=unreadable) iterations
    call get_command_argument(2, folder, status=too_long)
    if (command_argument_count() /= 2 .or. unreadable /= 0 .or. too_long /= 0) then
      stop "usage: inversion ITERATIONS FOLDER"
    end if
  end subroutine

  !> Collective. Sets `misfit` and `gradient` to their sums over all shots, the same on every rank.
  subroutine evaluate()
    type(lockstep_grain), allocatable :: grains(:)
    real(real64) :: shot_misfit
    integer :: i, shot
    call sampler%next(grains)
    do i = 1, size(grains)
      shot = int(grains(i)%samples(1))
      call model%begin(grains(i))
      call add_misfit_gradient(medium, shot, observed(:, :, shot), shot_misfit, shot_gradient)
      call model%add_loss(shot_misfit)
      call model%ready(1)
    end do
    call model%finish()
    misfit = model%loss()
    gradient = shot_gradient
    call model%clear()
  end subroutine

  !> The two-loop recursion of L-BFGS. With nothing remembered, a step of at most 1%.
  function descent() result(direction)
    real(real64) :: direction(nx, nz), along(memory), curvature(memory)
    integer :: i
    direction = -gradient
    do i = 1, remembered
      curvature(i) = sum(moves(:, :, i) * turns(:, :, i))
      along(i) = sum(moves(:, :, i) * direction) / curvature(i)
      direction = direction - along(i) * turns(:, :, i)
    end do
    if (remembered == 0) then
      direction = direction * background / (100 * maxval(abs(direction)))
    else
      direction = direction * sum(moves(:, :, 1) * turns(:, :, 1)) / sum(turns(:, :, 1)**2)
    end if
    do i = remembered, 1, -1
      along(i) = along(i) - sum(turns(:, :, i) * direction) / curvature(i)
      direction = direction + along(i) * moves(:, :, i)
    end do
  end function

  !> Collective. Halves the step until Armijo's condition holds. All ranks take the same branches,
  !> since they hold the same bits.
  subroutine search_line(direction, found)
    real(real64), intent(in) :: direction(nx, nz)
    logical, intent(out) :: found
    real(real64) :: start(nx, nz), start_gradient(nx, nz), start_misfit, length
    integer :: halvings
    start = medium
    start_gradient = gradient
    start_misfit = misfit
    do halvings = 0, 20
      length = 0.5_real64**halvings
      medium = start + length * direction
      call model%changed()
      call evaluate()
      found = misfit <= start_misfit + length * sum(start_gradient * direction) / 10000
      if (found) exit
    end do
    if (found) call remember(medium - start, gradient - start_gradient)
  end subroutine

  subroutine remember(move, turn)
    real(real64), intent(in) :: move(nx, nz), turn(nx, nz)
    if (sum(move * turn) <= 0) return
    moves = eoshift(moves, -1, move, dim=3)
    turns = eoshift(turns, -1, turn, dim=3)
    remembered = min(remembered + 1, memory)
  end subroutine

  subroutine report()
    if (team%rank() /= 0) return
    print "(a, i0, a, es21.15, a, f6.4)", "iteration=", iteration, " misfit=", misfit, &
      " error=", norm2(medium - true_medium()) / norm2(background - true_medium())
  end subroutine
end program
