!> Update rules, with the formulas and defaults of PyTorch.
module lockstep_optimizer_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_calls_m
  use lockstep_replica_m
  implicit none
  private
  public :: lockstep_optimizer, lockstep_group, lockstep_sgd, lockstep_adam, lockstep_adamw, &
      lockstep_adagrad

  !> A rule and the tensors that share it. One group may list none, and takes all the rest.
  type :: lockstep_group
    private
    type(c_group) :: options
    integer(c_int), allocatable :: ids(:)
    character(80) :: complaint = "a group must come from lockstep_sgd, lockstep_adam or the like"
  end type

  !> Updates a replica in one fused pass.
  type :: lockstep_optimizer
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure :: destroy => optimizer_destroy
    procedure :: step => optimizer_step
    procedure :: replayed => optimizer_replayed
    procedure :: steps => optimizer_steps
    procedure :: set_lr => optimizer_set_lr
    procedure :: lr => optimizer_lr
    procedure :: sharded => optimizer_sharded
    procedure, private :: optimizer_create, optimizer_create_groups
    generic :: create => optimizer_create, optimizer_create_groups
  end type

contains

  !> Every rule's options, with the rule's own defaults for those that are absent.
  type(lockstep_group) function group_of(rule, lr, weight_decay, tensors, momentum, beta1, beta2, &
      eps) result(group)
    integer, intent(in) :: rule
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: weight_decay, momentum, beta1, beta2, eps
    integer, intent(in), optional :: tensors(:)
    group%options = lockstep_fortran_group_defaults(rule, 0.0_c_double)
    group%complaint = ""
    call take(group%options%lr, lr, "lr", group%complaint)
    call take(group%options%weight_decay, weight_decay, "weight_decay", group%complaint)
    call take(group%options%momentum, momentum, "momentum", group%complaint)
    call take(group%options%beta1, beta1, "beta1", group%complaint)
    call take(group%options%beta2, beta2, "beta2", group%complaint)
    call take(group%options%eps, eps, "eps", group%complaint)
    if (present(tensors)) group%ids = tensors - 1
  end function

  type(lockstep_group) function lockstep_sgd(lr, momentum, nesterov, weight_decay, tensors) &
      result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: momentum, weight_decay
    logical, intent(in), optional :: nesterov
    integer, intent(in), optional :: tensors(:)
    group = group_of(lockstep_rule_sgd, lr, weight_decay, tensors, momentum=momentum)
    if (present(nesterov)) group%options%nesterov = nesterov
  end function

  type(lockstep_group) function lockstep_adam(lr, beta1, beta2, eps, weight_decay, tensors, &
      amsgrad) result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: beta1, beta2, eps, weight_decay
    integer, intent(in), optional :: tensors(:)
    logical, intent(in), optional :: amsgrad
    group = group_of(lockstep_rule_adam, lr, weight_decay, tensors, beta1=beta1, beta2=beta2, &
        eps=eps)
    if (present(amsgrad)) group%options%amsgrad = amsgrad
  end function

  type(lockstep_group) function lockstep_adamw(lr, beta1, beta2, eps, weight_decay, tensors, &
      amsgrad) result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: beta1, beta2, eps, weight_decay
    integer, intent(in), optional :: tensors(:)
    logical, intent(in), optional :: amsgrad
    group = group_of(lockstep_rule_adamw, lr, weight_decay, tensors, beta1=beta1, beta2=beta2, &
        eps=eps)
    if (present(amsgrad)) group%options%amsgrad = amsgrad
  end function

  type(lockstep_group) function lockstep_adagrad(lr, eps, weight_decay, tensors) result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: eps, weight_decay
    integer, intent(in), optional :: tensors(:)
    group = group_of(lockstep_rule_adagrad, lr, weight_decay, tensors, eps=eps)
  end function

  !> Collective.
  subroutine optimizer_create(optimizer, model, rule, shard, clip, stat)
    class(lockstep_optimizer), intent(out) :: optimizer
    type(lockstep_replica), intent(in) :: model
    type(lockstep_group), intent(in) :: rule
    integer, intent(in), optional :: shard
    class(*), intent(in), optional :: clip
    integer, intent(out), optional :: stat
    type(lockstep_group) :: groups(1)
    groups(1) = rule
    call optimizer_create_groups(optimizer, model, groups, shard, clip, stat)
  end subroutine

  !> Collective. Every parameter and table belongs to exactly one group.
  subroutine optimizer_create_groups(optimizer, model, groups, shard, clip, stat)
    class(lockstep_optimizer), intent(out) :: optimizer
    type(lockstep_replica), intent(in) :: model
    type(lockstep_group), intent(in), target :: groups(:)
    integer, intent(in), optional :: shard
    class(*), intent(in), optional :: clip
    integer, intent(out), optional :: stat
    type(c_group) :: records(size(groups))
    type(c_optimizer_options) :: options
    character(complaint_length) :: complaint
    integer :: i, j, tensors
    tensors = model%size(stat)
    if (tensors < 0) return
    complaint = ""
    do i = 1, size(groups)
      call require(groups(i)%complaint == "", groups(i)%complaint, complaint)
      records(i) = groups(i)%options
      if (.not. allocated(groups(i)%ids)) cycle
      records(i)%count = size(groups(i)%ids)
      if (records(i)%count > 0) records(i)%tensors = c_loc(groups(i)%ids)
      do j = 1, size(groups(i)%ids)
        call require_id(groups(i)%ids(j) + 1, tensors, complaint)
      end do
    end do
    options = c_optimizer_options(c_sizeof(options), or_else(shard, lockstep_shard_auto), 0)
    call take(options%clip, clip, "clip", complaint)
    ! The library refuses a negative count on every rank.
    call check_explained(c_optimizer_create(model%handle, records, &
        merge(size(records), -1, complaint == ""), options, optimizer%handle), complaint, stat)
  end subroutine

  subroutine optimizer_destroy(optimizer, stat)
    class(lockstep_optimizer), intent(inout) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_destroy(optimizer%handle), stat)
  end subroutine

  !> Collective. Finishes the reduction, updates and clears the gradients.
  subroutine optimizer_step(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_step(optimizer%handle), stat)
  end subroutine

  !> Collective. Call it after each launch of a CUDA graph that captured a step.
  subroutine optimizer_replayed(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(c_optimizer_replayed(optimizer%handle), stat)
  end subroutine

  integer(c_int64_t) function optimizer_steps(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    optimizer_steps = c_optimizer_steps(optimizer%handle)
    call check_last(stat)
  end function

  !> Sets the rate of every group, or of one. Every rank sets the same.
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

  real(c_double) function optimizer_lr(optimizer, group, stat) result(lr)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    lr = c_optimizer_lr(optimizer%handle, or_else(group, 1) - 1)
    call check_last(stat)
  end function

  logical function optimizer_sharded(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    optimizer_sharded = c_optimizer_sharded(optimizer%handle)
    call check_last(stat)
  end function
end module
