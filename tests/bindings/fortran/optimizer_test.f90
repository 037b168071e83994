! Schedules, vetoes, averages, slots, a custom rule and L-BFGS, through the module.

! An internal procedure that is passed on would need an executable stack.
module row_rule
  use, intrinsic :: iso_fortran_env, only: real64
  use lockstep
  implicit none
contains
  !> Moves each row by the sum of its gradients so far.
  subroutine update_rows(tensor)
    type(lockstep_owned_tensor), intent(in) :: tensor
    real(real64), pointer, dimension(:, :) :: values, slope, total
    call lockstep_f_pointer(tensor%values, values)
    call lockstep_f_pointer(tensor%gradient, slope)
    call lockstep_f_pointer(tensor%slots(2), total)
    total = total + slope
    values = values - tensor%lr * tensor%id * spread(sum(total, dim=2), 2, size(total, 2))
  end subroutine
end module

program fortran_optimizer_test
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use mpi_f08
  use lockstep
  use row_rule
  implicit none

  type(lockstep_team) :: team
  type(lockstep_replica) :: model
  type(lockstep_optimizer) :: optimizer
  real(real64), target :: x(2, 3), gradient(2, 3)
  integer :: rank, stat

  call MPI_Init()
  call team%create(MPI_COMM_WORLD, timeout=60)
  rank = team%rank()
  call model%create(team, [lockstep_parameter("x", lockstep_array(x), lockstep_array(gradient))])
  call schedules_and_plateaus()
  call vetoes()
  call averages_and_slots()
  call a_custom_rule()
  call lbfgs_within_bounds()
  call a_short_batch_is_dropped()
  call model%destroy()
  call team%destroy()
  call MPI_Finalize()
  if (rank == 0) print "(a)", "passed"

contains

  include "expect.inc"

  logical function near(actual, expected)
    real(real64), intent(in) :: actual
    real, intent(in) :: expected
    near = abs(actual - expected) < 1e-5
  end function

  subroutine backward(number)
    integer, intent(in) :: number
    call model%begin()
    gradient = number
    call model%add_loss(number)
    call model%ready(1)
  end subroutine

  subroutine schedules_and_plateaus()
    logical :: reduced
    x = 0
    call optimizer%create(model, lockstep_sgd(8))
    call optimizer%set_schedule(lockstep_constant(warmup=4))
    call expect(near(optimizer%scheduled_lr(), 2.0), "a warm-up")
    call optimizer%set_steps(2)
    call optimizer%set_schedule(lockstep_linear(total=8))
    call expect(near(optimizer%scheduled_lr(), 6.0), "a linear schedule")
    call optimizer%set_schedule(lockstep_cosine(warmup=1, total=4, end=0.5))
    call expect(near(optimizer%scheduled_lr(), 7.0), "a cosine")
    call optimizer%set_schedule(lockstep_step_decay(every=2))
    call expect(near(optimizer%scheduled_lr(), 0.8), "a decay in steps")
    call optimizer%set_schedule(lockstep_cosine(total=1.5), stat)
    call expect_refusal("`total` must be an integer")
    call optimizer%reduce_on_plateau(1)
    call optimizer%reduce_on_plateau(1, reduced, factor=0.5, patience=0)
    call expect(reduced, "a plateau")
    call expect(near(optimizer%lr(), 4.0), "the rate after a plateau")
    call optimizer%destroy()
  end subroutine

  subroutine vetoes()
    type(lockstep_step_results) :: results
    x = 1
    call optimizer%create(model, lockstep_sgd(1), skip_above=10)
    call backward(5)
    call optimizer%step()
    call backward(2)
    call model%assess()
    call expect(near(model%gradient_norm_of(1), sqrt(24.0)), "a tensor's norm")
    call optimizer%skip()
    results = model%latest()
    call expect(results%skipped_steps == 2 .and. near(results%loss, 2.0), "the latest results")
    call optimizer%set_weight_decay(0.5, group=1)
    call optimizer%set_clip(sqrt(6.0))
    call backward(2)
    call optimizer%step()
    call expect(optimizer%updates() == 1, "one update")
    call expect(near(x(2, 3), -0.5), "a clipped step with weight decay")
    call optimizer%destroy()
  end subroutine

  subroutine averages_and_slots()
    real(real64) :: slot(2, 3)
    real :: single(2, 3)
    x = 0
    call optimizer%create(model, lockstep_adam(4, eps=0), shard=lockstep_shard_on, ema=0.75)
    call expect(optimizer%slots(1) == "step exp_avg exp_avg_sq ema", "the slots' names")
    call optimizer%set_betas(0.5, 0.5)
    call backward(2)
    call optimizer%step()
    call optimizer%read_slot(1, "exp_avg", slot)
    call expect(near(slot(2, 2), 1.0), "a moment")
    call optimizer%use_average()
    call expect(optimizer%using_average(), "the average is in use")
    call expect(near(x(1, 3), -1.0), "the average")
    call optimizer%use_average(.false.)
    call expect(near(x(1, 3), -4.0), "the trained value")
    call optimizer%write_slot(1, "step", 7_int64)
    call optimizer%read_slot(1, "exp_avg", single, stat)
    call expect_refusal("is f64[3,2]")
    call optimizer%write_slot(2, "exp_avg", slot, stat)
    call expect_refusal("no tensor 2")
    call optimizer%destroy()
  end subroutine

  subroutine a_custom_rule()
    integer :: step
    x = 0
    call optimizer%create(model, lockstep_custom_rule(update_rows, 0.5, slots="unused total"))
    do step = 1, 2
      call backward(step)
      call optimizer%step()
    end do
    call expect(near(x(2, 1), -6.0), "two steps of a custom rule")
    call optimizer%destroy()
  end subroutine

  subroutine lbfgs_within_bounds()
    type(lockstep_lbfgs) :: lbfgs
    real(real64) :: goal(2, 3), lower(2, 3)
    goal = reshape([1, 2, 3, 4, 5, 6], shape(goal))
    lower = 2
    x = 0
    call lbfgs%create(model, history=3)
    call lbfgs%set_bounds(1, upper=5)
    call solve(lbfgs, goal)
    call expect(all(abs(x - min(goal, 5.0_real64)) < 1e-5), "an upper bound")
    call lbfgs%set_element_bounds(1, lower, lower + 1)
    call lbfgs%restart()
    call solve(lbfgs, goal)
    call expect(near(lbfgs%loss(), 15.0), "the loss within arrays of bounds")
    call expect(lockstep_lbfgs_status_name(lbfgs%status()) == "small_gradient", "the status")
    call expect(lbfgs%evaluations() > lbfgs%iterations(), "the counts")
    call lbfgs%destroy()
  end subroutine

  subroutine solve(lbfgs, goal)
    type(lockstep_lbfgs), intent(in) :: lbfgs
    real(real64), intent(in) :: goal(2, 3)
    do while (lbfgs%next())
      call model%begin()
      gradient = 2 * (x - goal)
      call model%add_loss(sum((x - goal)**2))
      call lbfgs%step()
    end do
  end subroutine

  subroutine a_short_batch_is_dropped()
    type(lockstep_sampler) :: sampler
    call sampler%create(team, samples=10, batch=4, drop_last=.true.)
    call expect(sampler%batches_per_epoch() == 2, "drop_last")
    call sampler%destroy()
  end subroutine
end program
