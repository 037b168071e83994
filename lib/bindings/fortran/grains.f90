!> A micro-batch, and its form in the C API.
module lockstep_grains_m
  use, intrinsic :: iso_c_binding
  use lockstep_c_m
  implicit none
  private
  public :: lockstep_grain, grain_to_c, grains_from_c

  !> A sampler fills in every component; a caller without one sets the first three.
  type :: lockstep_grain
    integer(c_int64_t) :: index = 1  !< Its place among the grains of the global batch.
    real(c_double) :: weight = 1
    logical :: last = .true.  !< Whether it is this rank's last grain of the step.
    integer(c_int64_t) :: seed = 0
    integer(c_int64_t), allocatable :: samples(:)
  end type

contains

  pure type(c_grain) function grain_to_c(grain)
    type(lockstep_grain), intent(in) :: grain
    grain_to_c = c_grain(grain%index - 1, grain%weight, grain%last, grain%seed, c_null_ptr, 0)
  end function

  subroutine grains_from_c(first, count, grains)
    type(c_ptr), intent(in) :: first
    integer(c_int64_t), intent(in) :: count
    type(lockstep_grain), allocatable, intent(out) :: grains(:)
    type(c_grain), pointer :: records(:)
    integer(c_int64_t), pointer :: samples(:)
    integer(c_int64_t) :: i
    allocate (grains(count))
    if (count > 0) call c_f_pointer(first, records, [count])
    do i = 1, count
      associate (record => records(i))
        call c_f_pointer(record%samples, samples, [record%count])
        grains(i) = lockstep_grain(record%index + 1, record%weight, record%last, record%seed)
        grains(i)%samples = samples + 1
      end associate
    end do
  end subroutine
end module
