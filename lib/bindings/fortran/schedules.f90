!> Schedules for an optimizer's rates. lockstep/schedule.hpp has their formulas.
module lockstep_schedules_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_calls_m
  implicit none
  private
  public :: lockstep_schedule, lockstep_constant, lockstep_linear, lockstep_cosine, &
      lockstep_step_decay, schedule_to_c

  !> Multiplies an optimizer's rates. Make one with `lockstep_cosine` or the like.
  type :: lockstep_schedule
    private
    type(c_schedule) :: options
    character(80) :: complaint = "a schedule must come from lockstep_cosine or the like"
  end type

contains

  type(lockstep_schedule) function schedule_of(kind, warmup, total, end, every, factor) &
      result(schedule)
    integer, intent(in) :: kind
    class(*), intent(in), optional :: warmup, total, end, every, factor
    schedule%options = lockstep_fortran_schedule_defaults(to_c_int(kind))
    schedule%complaint = ""
    call take(schedule%options%warmup, warmup, "warmup", schedule%complaint)
    call take(schedule%options%total, total, "total", schedule%complaint)
    call take(schedule%options%end, end, "end", schedule%complaint)
    call take(schedule%options%every, every, "every", schedule%complaint)
    call take(schedule%options%factor, factor, "factor", schedule%complaint)
  end function

  !> A rate that rises for `warmup` updates, and then stays. Local; no wait; no errors.
  type(lockstep_schedule) function lockstep_constant(warmup) result(schedule)
    class(*), intent(in) :: warmup
    schedule = schedule_of(lockstep_schedule_constant, warmup)
  end function

  !> After the warm-up, the rate falls in a straight line until update `total`.
  !> Local; no wait; no errors.
  type(lockstep_schedule) function lockstep_linear(warmup, total, end) result(schedule)
    class(*), intent(in), optional :: warmup, end
    class(*), intent(in) :: total
    schedule = schedule_of(lockstep_schedule_linear, warmup, total, end)
  end function

  !> After the warm-up, the rate falls along half a cosine until update `total`.
  !> Local; no wait; no errors.
  type(lockstep_schedule) function lockstep_cosine(warmup, total, end) result(schedule)
    class(*), intent(in), optional :: warmup, end
    class(*), intent(in) :: total
    schedule = schedule_of(lockstep_schedule_cosine, warmup, total, end)
  end function

  !> After the warm-up, the rate is multiplied by `factor` at intervals of `every` updates.
  !> Local; no wait; no errors.
  type(lockstep_schedule) function lockstep_step_decay(warmup, every, factor) result(schedule)
    class(*), intent(in), optional :: warmup, factor
    class(*), intent(in) :: every
    schedule = schedule_of(lockstep_schedule_step_decay, warmup, every=every, factor=factor)
  end function

  subroutine schedule_to_c(schedule, record, complaint)
    type(lockstep_schedule), intent(in) :: schedule
    type(c_schedule), intent(out) :: record
    character(*), intent(out) :: complaint
    record = schedule%options
    complaint = schedule%complaint
  end subroutine
end module
