!> Updates a replica by the rules of its groups.
module lockstep_optimizer_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_replica_m
  use lockstep_rules_m
  use lockstep_schedules_m
  implicit none
  private
  public :: lockstep_optimizer

  !> Updates a replica in one fused pass.
  type :: lockstep_optimizer
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
    !> The library calls a custom rule through its group.
    type(lockstep_group), pointer, private :: groups(:) => null()
    integer, private :: tensors = huge(0)
  contains
    procedure :: destroy => optimizer_destroy
    procedure :: step => optimizer_step
    procedure :: skip => optimizer_skip
    procedure :: replayed => optimizer_replayed
    procedure :: steps => optimizer_steps
    procedure :: updates => optimizer_updates
    procedure :: sharded => optimizer_sharded
    procedure :: set_lr => optimizer_set_lr
    procedure :: set_weight_decay => optimizer_set_weight_decay
    procedure :: set_betas => optimizer_set_betas
    procedure :: set_momentum => optimizer_set_momentum
    procedure :: set_clip => optimizer_set_clip
    procedure :: set_schedule => optimizer_set_schedule
    procedure :: lr => optimizer_lr
    procedure :: scheduled_lr => optimizer_scheduled_lr
    procedure :: reduce_on_plateau => optimizer_reduce_on_plateau
    procedure :: use_average => optimizer_use_average
    procedure :: using_average => optimizer_using_average
    procedure :: slots => optimizer_slots
    procedure :: read_slot => optimizer_read_slot
    procedure :: write_slot => optimizer_write_slot
    procedure :: set_steps => optimizer_set_steps
    procedure, private :: optimizer_create, optimizer_create_groups
    generic :: create => optimizer_create, optimizer_create_groups
  end type

contains

  !> Updates every parameter and table by one rule.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory.
  subroutine optimizer_create(optimizer, model, rule, shard, clip, stat, ema, skip_above)
    class(lockstep_optimizer), intent(out) :: optimizer
    class(lockstep_replica), intent(in) :: model
    type(lockstep_group), intent(in) :: rule
    integer, intent(in), optional :: shard
    class(*), intent(in), optional :: clip, ema, skip_above
    integer, intent(out), optional :: stat
    type(lockstep_group) :: groups(1)
    groups(1) = rule
    call optimizer_create_groups(optimizer, model, groups, shard, clip, stat, ema, skip_above)
  end subroutine

  !> Every parameter and table belongs to exactly one group.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory.
  subroutine optimizer_create_groups(optimizer, model, groups, shard, clip, stat, ema, skip_above)
    class(lockstep_optimizer), intent(out) :: optimizer
    class(lockstep_replica), intent(in) :: model
    type(lockstep_group), intent(in) :: groups(:)
    integer, intent(in), optional :: shard
    class(*), intent(in), optional :: clip, ema, skip_above
    integer, intent(out), optional :: stat
    type(c_group) :: records(size(groups))
    type(c_optimizer_options) :: options
    character(complaint_length) :: complaint
    integer :: i
    optimizer%tensors = model%size(stat)
    if (optimizer%tensors < 0) return
    complaint = ""
    allocate (optimizer%groups(size(groups)), source=groups)
    do i = 1, size(groups)
      call group_to_c(optimizer%groups(i), optimizer%tensors, records(i), complaint)
    end do
    options = c_optimizer_options(c_sizeof(options), or_else(shard, lockstep_shard_auto), 0, 0, 0)
    call take(options%clip, clip, "clip", complaint)
    call take(options%ema, ema, "ema", complaint)
    call take(options%skip_above, skip_above, "skip_above", complaint)
    ! The library refuses a negative count on every rank.
    call check_explained(c_optimizer_create(model%handle, records, &
        merge(size(records), -1, complaint == ""), options, optimizer%handle), complaint, stat)
    if (.not. c_associated(optimizer%handle)) deallocate (optimizer%groups)
  end subroutine

  !> Ends the optimizer.
  !> Collective; waits for the ranks only if the team ends with it; fails on all: mismatch.
  subroutine optimizer_destroy(optimizer, stat)
    class(lockstep_optimizer), intent(inout) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_destroy(optimizer%handle), stat)
    if (associated(optimizer%groups)) deallocate (optimizer%groups)
  end subroutine

  !> Finishes the reduction, updates and clears the gradients.
  !> Collective;
  !> waits for the ranks, unless NCCL queues it, and the stream with tables or a custom rule;
  !> fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  subroutine optimizer_step(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_step(optimizer%handle), stat)
  end subroutine

  !> Call it after each launch of a CUDA graph that captured a step.
  !> Collective, between steps; waits for the ranks, unless NCCL queues it;
  !> fails on all: not_finite, limit; fails here: invalid_state.
  subroutine optimizer_replayed(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_replayed(optimizer%handle), stat)
  end subroutine

  !> Steps so far. Skipped ones count. Local; no wait; no errors.
  integer(c_int64_t) function optimizer_steps(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    optimizer_steps = c_optimizer_steps(optimizer%handle)
    call check_last(stat)
  end function

  !> Sets the rate of every group, or of one. Every rank sets the same.
  !> Local; no wait; fails here: invalid_argument.
  subroutine optimizer_set_lr(optimizer, lr, group, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: lr
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    real(c_double) :: rate
    if (not_real(rate, lr, "lr", stat)) return
    if (present(group)) then
      call check(c_optimizer_set_group_lr(optimizer%handle, group - 1, rate), stat)
    else
      call check(c_optimizer_set_lr(optimizer%handle, rate), stat)
    end if
  end subroutine

  !> The rate that the schedule multiplies. Local; no wait; fails here: invalid_argument.
  real(c_double) function optimizer_lr(optimizer, group, stat) result(lr)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    lr = c_optimizer_lr(optimizer%handle, or_else(group, 1) - 1)
    call check_last(stat)
  end function

  !> Whether each rank keeps only its share of the state. Local; no wait; no errors.
  logical function optimizer_sharded(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    optimizer_sharded = c_optimizer_sharded(optimizer%handle)
    call check_last(stat)
  end function

  !> Takes the place of `step`, and discards the gradients.
  !> Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
  !> fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  subroutine optimizer_skip(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_skip(optimizer%handle), stat)
  end subroutine

  !> The steps that were not skipped, which is what a schedule counts.
  !> Local; waits for the stream; fails here: timeout, peer_failed.
  integer(c_int64_t) function optimizer_updates(optimizer, stat) result(updates)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_updates(optimizer%handle, updates), stat)
  end function

  !> Sets the weight decay of every group, or of one.
  !> Local; no wait; fails here: invalid_argument.
  subroutine optimizer_set_weight_decay(optimizer, decay, group, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: decay
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    real(c_double) :: value
    if (not_real(value, decay, "decay", stat)) return
    if (present(group)) then
      call check(c_optimizer_set_group_weight_decay(optimizer%handle, group - 1, value), stat)
    else
      call check(c_optimizer_set_weight_decay(optimizer%handle, value), stat)
    end if
  end subroutine

  !> Sets the momentum of every group that has one, or of one.
  !> Local; no wait; fails here: invalid_argument.
  subroutine optimizer_set_momentum(optimizer, momentum, group, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: momentum
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    real(c_double) :: value
    if (not_real(value, momentum, "momentum", stat)) return
    if (present(group)) then
      call check(c_optimizer_set_group_momentum(optimizer%handle, group - 1, value), stat)
    else
      call check(c_optimizer_set_momentum(optimizer%handle, value), stat)
    end if
  end subroutine

  !> Sets the betas of every group that has them, or of one.
  !> Local; no wait; fails here: invalid_argument.
  subroutine optimizer_set_betas(optimizer, beta1, beta2, group, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: beta1, beta2
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    real(c_double) :: first, second
    if (not_real(first, beta1, "beta1", stat)) return
    if (not_real(second, beta2, "beta2", stat)) return
    if (present(group)) then
      call check(c_optimizer_set_group_betas(optimizer%handle, group - 1, first, second), stat)
    else
      call check(c_optimizer_set_betas(optimizer%handle, first, second), stat)
    end if
  end subroutine

  !> Sets the largest norm of the gradient, or 0 for none.
  !> Local; no wait; fails here: invalid_argument.
  subroutine optimizer_set_clip(optimizer, clip, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: clip
    integer, intent(out), optional :: stat
    real(c_double) :: value
    if (not_real(value, clip, "clip", stat)) return
    call check(c_optimizer_set_clip(optimizer%handle, value), stat)
  end subroutine

  !> Has the schedule multiply every group's rate from now on.
  !> Local; no wait; fails here: invalid_argument.
  subroutine optimizer_set_schedule(optimizer, schedule, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    type(lockstep_schedule), intent(in) :: schedule
    integer, intent(out), optional :: stat
    type(c_schedule) :: record
    character(complaint_length) :: complaint
    call schedule_to_c(schedule, record, complaint)
    if (refused(complaint, stat)) return
    call check(c_optimizer_set_schedule(optimizer%handle, record), stat)
  end subroutine

  !> The rate of the next update.
  !> Local; waits for the stream; fails here: invalid_argument.
  real(c_double) function optimizer_scheduled_lr(optimizer, group, stat) result(lr)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    call check(c_optimizer_scheduled_lr(optimizer%handle, or_else(group, 1) - 1, lr), stat)
  end function

  !> Takes a score, of which lower is better, and lowers every group's rate once the scores have
  !> stopped improving.
  !> Collective, between steps; waits for the ranks; fails on all: invalid_argument, mismatch.
  subroutine optimizer_reduce_on_plateau(optimizer, score, reduced, factor, patience, threshold, &
      cooldown, min_lr, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: score
    logical, intent(out), optional :: reduced
    class(*), intent(in), optional :: factor, patience, threshold, cooldown, min_lr
    integer, intent(out), optional :: stat
    type(c_plateau_options) :: options
    character(complaint_length) :: complaint
    real(c_double) :: value
    logical(c_bool) :: answer
    complaint = ""
    value = 0
    options = lockstep_fortran_plateau_defaults()
    call take(value, score, "score", complaint)
    call take(options%factor, factor, "factor", complaint)
    call take(options%patience, patience, "patience", complaint)
    call take(options%threshold, threshold, "threshold", complaint)
    call take(options%cooldown, cooldown, "cooldown", complaint)
    call take(options%min_lr, min_lr, "min_lr", complaint)
    if (complaint /= "") options%size = 0  ! The library refuses that on every rank.
    call check_explained(c_optimizer_reduce_on_plateau(optimizer%handle, value, options, answer), &
        complaint, stat)
    if (present(reduced)) reduced = answer
  end subroutine

  !> Puts the moving average into the parameters; .false. puts the trained ones back.
  !> Collective, between steps; waits for the ranks; fails on all: invalid_state.
  subroutine optimizer_use_average(optimizer, use, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    logical, intent(in), optional :: use
    integer, intent(out), optional :: stat
    logical(c_bool) :: wanted
    wanted = .true.
    if (present(use)) wanted = use
    call check(c_optimizer_use_average(optimizer%handle, wanted), stat)
  end subroutine

  !> Whether the parameters hold the moving average. Local; no wait; no errors.
  logical function optimizer_using_average(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    optimizer_using_average = c_optimizer_using_average(optimizer%handle)
    call check_last(stat)
  end function

  !> The names of the state that is kept for a tensor, between spaces.
  !> Local; no wait; fails here: invalid_argument.
  function optimizer_slots(optimizer, id, stat) result(names)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    character(:), allocatable :: names
    character(complaint_length) :: complaint
    complaint = ""
    names = ""
    call require_id(id, optimizer%tensors, complaint)
    if (refused(complaint, stat)) return
    names = from_c(c_optimizer_slots(optimizer%handle, id - 1))
    call check_last(stat)
  end function

  !> Copies a whole slot to an array of its type and size.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, mismatch.
  subroutine optimizer_read_slot(optimizer, id, slot, to, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(in) :: id
    character(*), intent(in) :: slot
    type(*), dimension(..), target :: to
    integer, intent(out), optional :: stat
    type(lockstep_array) :: array
    character(complaint_length) :: complaint
    complaint = ""
    array = array_of(to)
    call require_id(id, optimizer%tensors, complaint)
    call require_usable(array, "the array for the slot", complaint)
    call check_explained(c_optimizer_read_slot(optimizer%handle, id - 1, to_c(slot), &
        array%address, count_unless(complaint, array), array%type), complaint, stat)
  end subroutine

  !> Overwrites a whole slot. Every rank passes the same elements.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, mismatch.
  subroutine optimizer_write_slot(optimizer, id, slot, from, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(in) :: id
    character(*), intent(in) :: slot
    type(*), dimension(..), target :: from
    integer, intent(out), optional :: stat
    type(lockstep_array) :: array
    character(complaint_length) :: complaint
    complaint = ""
    array = array_of(from)
    call require_id(id, optimizer%tensors, complaint)
    call require_usable(array, "the array for the slot", complaint)
    call check_explained(c_optimizer_write_slot(optimizer%handle, id - 1, to_c(slot), &
        array%address, count_unless(complaint, array), array%type), complaint, stat)
  end subroutine

  !> Sets `steps` and `updates`, for a run that began elsewhere.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, mismatch.
  subroutine optimizer_set_steps(optimizer, steps, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: steps
    integer, intent(out), optional :: stat
    integer(c_int64_t) :: value
    character(complaint_length) :: complaint
    complaint = ""
    value = -1  ! The library refuses that on every rank.
    call take(value, steps, "steps", complaint)
    call check_explained(c_optimizer_set_steps(optimizer%handle, value), complaint, stat)
  end subroutine
end module
