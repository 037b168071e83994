!> Forced Burgers turbulence on a ring, by finite volumes, on a fine grid or on a coarse one.
module burgers
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  implicit none
  private
  public :: decompose, exchange, coarsen, find_flux, advance, squared_error

  !> The coarse grid has `cells` cells, in tiles of which each rank has a run.
  integer, parameter, public :: cells = 128, tile = 16, refinement = 8, halo = 2
  integer, public, protected :: rank, first, own  ! This rank's first coarse cell, and their number.

  real(real64), parameter :: pi = acos(-1.0_real64), viscosity = 0.01_real64, dt = 1e-3_real64
  integer :: left, right

contains

  subroutine decompose()
    integer :: ranks
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    if (ranks > cells / tile) error stop "there are more ranks than tiles"
    first = tile * (rank * (cells / tile) / ranks) + 1
    own = tile * ((rank + 1) * (cells / tile) / ranks) + 1 - first
    left = modulo(rank - 1, ranks)
    right = modulo(rank + 1, ranks)
  end subroutine

  !> Fills the halos from the neighbours.
  subroutine exchange(u)
    real(real64), contiguous, intent(inout) :: u(1 - halo:)
    integer :: n
    n = size(u) - 2 * halo
    call MPI_Sendrecv(u(n - halo + 1), halo, MPI_REAL8, right, 0, u(1 - halo), halo, MPI_REAL8, &
                      left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    call MPI_Sendrecv(u(1), halo, MPI_REAL8, left, 0, u(n + 1), halo, MPI_REAL8, &
                      right, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
  end subroutine

  subroutine coarsen(fine, coarse)
    real(real64), intent(in) :: fine(1 - halo:)
    real(real64), intent(inout) :: coarse(1 - halo:)
    coarse(1:own) = sum(reshape(fine(1:own * refinement), [refinement, own]), 1) / refinement
  end subroutine

  !> The flux through each cell's right face. It fills the halos of `u`.
  subroutine find_flux(u, flux)
    real(real64), contiguous, intent(inout) :: u(1 - halo:), flux(1 - halo:)
    integer :: n
    n = size(u) - 2 * halo
    call exchange(u)
    associate (a => u(1:n), b => u(2:n + 1))
      flux(1:n) = (a * a + a * b + b * b) / 6 - viscosity * (b - a) / spacing_of(n)
    end associate
  end subroutine

  subroutine advance(u, flux, step)
    real(real64), contiguous, intent(inout) :: u(1 - halo:), flux(1 - halo:)
    integer, intent(in) :: step
    real(real64) :: x, t, forcing
    integer :: n, i
    n = size(u) - 2 * halo
    t = step * dt
    call exchange(flux)
    do i = 1, n
      x = ((first - 1) * (n / own) + i - 0.5_real64) * spacing_of(n)
      forcing = sin(x - 0.7_real64 * t) + sin(2 * x + 1.3_real64 * t) + sin(3 * x - 2 * t) / 2
      u(i) = u(i) + dt * (forcing - (flux(i) - flux(i - 1)) / spacing_of(n))
    end do
  end subroutine

  !> The mean, over this rank's cells, of the square of what the coarse field is off by.
  real(real64) function squared_error(fine, coarse)
    real(real64), intent(in) :: fine(1 - halo:), coarse(1 - halo:)
    real(real64) :: truth(1 - halo:own + halo)
    call coarsen(fine, truth)
    squared_error = sum((coarse(1:own) - truth(1:own))**2) / own
  end function

  !> That of the grid on which this rank has `n` cells.
  pure real(real64) function spacing_of(n)
    integer, intent(in) :: n
    spacing_of = 2 * pi / (cells * (n / own))
  end function
end module
