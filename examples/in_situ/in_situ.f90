! The solver of plain.f90, with a closure: a network that gives the flux that the coarse grid misses.
! It learns from the fine run until the coarse run branches off, which then uses it.
!
!   python closure.py closure.pt2
!   mpirun -n 3 in-situ STEPS closure.pt2 FOLDER
!
! It resumes from FOLDER. The result has the same bits on any number of ranks, resumed or not.
program in_situ
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  use burgers
  use lockstep
  implicit none

  integer, parameter :: branch = 4000
  real(real64), allocatable, target :: fine(:), coarse(:), fine_flux(:), coarse_flux(:)
  real(real64) :: error
  character(4096) :: word
  integer :: steps, step
  type(lockstep_team) :: team
  type(lockstep_network) :: net
  type(lockstep_optimizer) :: optimizer
  type(lockstep_reservoir) :: reservoir
  type(lockstep_statistics) :: scales(2)  ! Of the stencils, and of the missing fluxes.
  type(lockstep_checkpoints) :: checkpoints
  logical :: restored

  call get_command_argument(1, word)
  read (word, *) steps
  call MPI_Init()
  call decompose()
  allocate (fine(1 - halo:own * refinement + halo), coarse(1 - halo:own + halo), source=0.0_real64)
  allocate (fine_flux, source=fine)
  allocate (coarse_flux, source=coarse)
  call set_up()

  do step = max(int(checkpoints%step()), 0) + 1, steps
    if (step <= branch) call coarsen(fine, coarse)
    call find_flux(fine, fine_flux)
    call find_flux(coarse, coarse_flux)
    if (step <= branch) call learn()
    if (step > branch) call add_closure()
    call advance(fine, fine_flux, step)
    call advance(coarse, coarse_flux, step)
    if (mod(step, 1000) == 0 .or. step == steps) call checkpoints%save(step)
  end do

  call team%mean(squared_error(fine, coarse), error, weight=own)
  if (rank == 0) print "(a, es9.3)", "error=", sqrt(error)
  call checkpoints%wait()
  call MPI_Finalize()

contains

  subroutine set_up()
    call team%create(MPI_COMM_WORLD)
    call get_command_argument(2, word)
    call net%create(team, word, reproducible=.true.)
    call optimizer%create(net, lockstep_adam(3e-3))
    call optimizer%set_schedule(lockstep_cosine(warmup=100, total=branch))
    call reservoir%create(team, [lockstep_sample_field("stencil", lockstep_f32, [4]), &
                                 lockstep_sample_field("flux", lockstep_f32, [1])], &
                          capacity=50000, batch=256, grain=64)
    call scales(1)%create(team, features=4)
    call scales(2)%create(team, features=1)

    call get_command_argument(3, word)
    call checkpoints%create(team, word)
    call checkpoints%track_distributed("fine", lockstep_array(fine), global=[cells * refinement], &
                                       first=[(first - 1) * refinement + 1], halo=[halo])
    call checkpoints%track_distributed("coarse", lockstep_array(coarse), global=[cells], &
                                       first=[first], halo=[halo])
    call checkpoints%track(net)
    call checkpoints%track(optimizer)
    call checkpoints%track(reservoir)
    call checkpoints%track(scales(1), "stencil")
    call checkpoints%track(scales(2), "flux")
    call checkpoints%restore(restored)
  end subroutine

  !> The mean of the two cells at a face, and the three differences around it.
  function stencils(from, to)
    integer, intent(in) :: from, to
    real :: stencils(4, from:to)
    integer :: i
    do i = from, to
      stencils(:, i) = real([sum(coarse(i:i + 1)) / 2, coarse(i:i + 2) - coarse(i - 1:i + 1)])
    end do
  end function

  subroutine learn()
    real, target :: x(4, own), y(1, own)
    type(lockstep_grain), allocatable :: grains(:)
    integer :: i
    x = stencils(1, own)
    y(1, :) = real(fine_flux(refinement:own * refinement:refinement) - coarse_flux(1:own))
    call scales(1)%add(x)
    call scales(2)%add(y)
    call reservoir%add([lockstep_array(x), lockstep_array(y)])
    call reservoir%next(grains)
    do i = 1, size(grains)
      call scales(1)%normalise(reservoir%samples(1, grains(i)))
      call scales(2)%normalise(reservoir%samples(2, grains(i)))
      call net%begin(grains(i))
      call net%backward(reservoir%samples(1, grains(i)), reservoir%samples(2, grains(i)))
    end do
    call optimizer%step()
  end subroutine

  !> A sample's bits depend on the batch that it is in, so each call takes one of the fixed tiles.
  subroutine add_closure()
    real :: x(4, tile), y(1, tile)
    integer :: i
    do i = 1, own, tile
      x = stencils(i, i + tile - 1)
      call scales(1)%normalise(x)
      call net%forward(x, y)
      call scales(2)%denormalise(y)
      coarse_flux(i:i + tile - 1) = coarse_flux(i:i + tile - 1) + y(1, :)
    end do
  end subroutine
end program
