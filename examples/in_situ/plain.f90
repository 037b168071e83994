! The solver by itself. A coarse run branches off the fine one, and cannot resolve its shocks.
!
!   mpirun -n 3 plain-solver STEPS
program plain
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  use burgers
  implicit none

  integer, parameter :: branch = 4000
  real(real64), allocatable, target :: fine(:), coarse(:), fine_flux(:), coarse_flux(:)
  real(real64) :: error
  character(4096) :: word
  integer :: steps, step

  call get_command_argument(1, word)
  read (word, *) steps
  call MPI_Init()
  call decompose()
  allocate (fine(1 - halo:own * refinement + halo), coarse(1 - halo:own + halo), source=0.0_real64)
  allocate (fine_flux, source=fine)
  allocate (coarse_flux, source=coarse)

  do step = 1, steps
    if (step <= branch) call coarsen(fine, coarse)
    call find_flux(fine, fine_flux)
    call find_flux(coarse, coarse_flux)
    call advance(fine, fine_flux, step)
    call advance(coarse, coarse_flux, step)
  end do

  error = squared_error(fine, coarse) * own / cells
  call MPI_Allreduce(MPI_IN_PLACE, error, 1, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD)
  if (rank == 0) print "(a, es9.3)", "error=", sqrt(error)
  call MPI_Finalize()
end program
