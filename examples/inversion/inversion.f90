! Full-waveform inversion. Lockstep deals out the shots, sums their gradients, chooses each model to
! try by L-BFGS, and keeps checkpoints.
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

  type(lockstep_team) :: team
  type(lockstep_replica) :: model
  type(lockstep_lbfgs) :: lbfgs
  type(lockstep_sampler) :: sampler
  type(lockstep_checkpoints) :: checkpoints
  ! Lockstep keeps the addresses of these, so they must be targets.
  real(real64), target :: medium(nx, nz) = background, shot_gradient(nx, nz)
  real(real64) :: observed(nz, nt, shots)
  character(4096) :: folder
  integer :: iterations, provided, shot
  logical :: restored, accepted

  call read_arguments()
  call MPI_Init_thread(MPI_THREAD_FUNNELED, provided)
  call team%create(MPI_COMM_WORLD, device=lockstep_device_cpu)
  call model%create(team, [lockstep_parameter("medium", lockstep_array(medium), &
                                              gradient=lockstep_array(shot_gradient))], &
                    result=lockstep_sum, reproducible=.true.)
  call lbfgs%create(model, first_move=background / 20)
  ! The solver is unstable above 0.5.
  call lbfgs%set_bounds(1, lower=0.1_real64, upper=0.45_real64)
  call sampler%create(team, samples=shots, batch=shots, grain=1, shuffle=.false.)

  call checkpoints%create(team, folder)
  call checkpoints%track(model)
  call checkpoints%track(lbfgs)
  call checkpoints%restore(restored)
  if (.not. restored) call model%replicate()

  do shot = 1, shots
    observed(:, :, shot) = traces_of(true_medium(), shot)
  end do
  if (restored) call report()
  do while (lbfgs%iterations() < iterations)
    if (.not. lbfgs%next()) exit
    call evaluate()
    call lbfgs%step(accepted)
    if (.not. accepted) cycle
    call report()
    if (mod(int(lbfgs%iterations()), 5) == 0) call checkpoints%save(lbfgs%iterations())
  end do
  if (checkpoints%step() /= lbfgs%iterations()) call checkpoints%save(lbfgs%iterations())

  call checkpoints%wait()
  call checkpoints%destroy()
  call sampler%destroy()
  call lbfgs%destroy()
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

  !> Adds the misfit and the gradient of this rank's shots.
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
  end subroutine

  subroutine report()
    if (team%rank() /= 0) return
    print "(a, i0, a, es21.15, a, f6.4)", "iteration=", lbfgs%iterations(), " misfit=", &
      lbfgs%loss(), " error=", norm2(medium - true_medium()) / norm2(background - true_medium())
  end subroutine
end program
