!> Acoustic waves in a box, between a well of sources and a well of receivers. It knows nothing of
!> Lockstep. The medium is the squared Courant number, (speed * dt / dx)**2, in each cell.
module waves
  use, intrinsic :: iso_fortran_env, only: real64
  implicit none
  private
  public :: nx, nz, nt, shots, background, true_medium, traces_of, add_misfit_gradient

  integer, parameter :: nx = 30, nz = 24, nt = 150, shots = 7
  integer, parameter :: source_well = 3, receiver_well = nx - 2
  real(real64), parameter :: background = 0.2_real64

contains

  !> A fast lens between the wells.
  pure function true_medium() result(medium)
    real(real64) :: medium(nx, nz)
    integer :: i, k
    do concurrent (i = 1:nx, k = 1:nz)
      medium(i, k) = background * (1 + exp(-((i - 15)**2 + (k - 10)**2) / 30.0_real64) / 5)
    end do
  end function

  !> With zero beyond the edges, which makes it its own adjoint.
  pure function laplacian(u)
    real(real64), intent(in) :: u(nx, nz)
    real(real64) :: laplacian(nx, nz)
    laplacian = -4 * u
    laplacian(2:, :) = laplacian(2:, :) + u(:nx - 1, :)
    laplacian(:nx - 1, :) = laplacian(:nx - 1, :) + u(2:, :)
    laplacian(:, 2:) = laplacian(:, 2:) + u(:, :nz - 1)
    laplacian(:, :nz - 1) = laplacian(:, :nz - 1) + u(:, 2:)
  end function

  pure real(real64) function ricker(t)
    integer, intent(in) :: t
    associate (phase => ((t - 20) / 7.0_real64)**2)
      ricker = (1 - 2 * phase) * exp(-phase)
    end associate
  end function

  pure subroutine propagate(medium, shot, u)
    real(real64), intent(in) :: medium(nx, nz)
    integer, intent(in) :: shot
    real(real64), allocatable, intent(out) :: u(:, :, :)
    integer :: t
    allocate (u(nx, nz, -1:nt), source=0.0_real64)
    do t = 1, nt
      u(:, :, t) = 2 * u(:, :, t - 1) - u(:, :, t - 2) + medium * laplacian(u(:, :, t - 1))
      u(source_well, 3 * shot, t) = u(source_well, 3 * shot, t) + ricker(t)
    end do
  end subroutine

  pure function traces_of(medium, shot) result(traces)
    real(real64), intent(in) :: medium(nx, nz)
    integer, intent(in) :: shot
    real(real64) :: traces(nz, nt)
    real(real64), allocatable :: u(:, :, :)
    call propagate(medium, shot, u)
    traces = u(receiver_well, :, 1:)
  end function

  !> One shot's least-squares misfit, and its exact gradient from the residuals run backwards.
  pure subroutine add_misfit_gradient(medium, shot, observed, misfit, gradient)
    real(real64), intent(in) :: medium(nx, nz), observed(nz, nt)
    integer, intent(in) :: shot
    real(real64), intent(out) :: misfit
    real(real64), intent(inout) :: gradient(nx, nz)
    real(real64), allocatable :: u(:, :, :)
    real(real64), dimension(nx, nz) :: now, next, after_next
    integer :: t
    call propagate(medium, shot, u)
    misfit = sum((u(receiver_well, :, 1:) - observed)**2) / 2
    next = 0
    after_next = 0
    do t = nt, 1, -1
      now = 2 * next - after_next + laplacian(medium * next)
      now(receiver_well, :) = now(receiver_well, :) + u(receiver_well, :, t) - observed(:, t)
      gradient = gradient + now * laplacian(u(:, :, t - 1))
      after_next = next
      next = now
    end do
  end subroutine
end module
