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

  type, bind(c) :: c_group
    integer(c_size_t) :: size
    integer(c_int) :: rule
    logical(c_bool) :: nesterov
    real(c_double) :: lr, momentum, beta1, beta2, eps, weight_decay
    type(c_ptr) :: tensors
    integer(c_int64_t) :: count
  end type

  type, bind(c) :: c_optimizer_options
    integer(c_size_t) :: size
    integer(c_int) :: shard
    real(c_double) :: clip
  end type

  !> A rule and the tensors that share it. One group may list none, and takes all the rest.
  type :: lockstep_group
    private
    type(c_group) :: options
    integer(c_int), allocatable :: ids(:)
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

  interface
    integer(c_int) function lockstep_optimizer_destroy(handle) bind(c)
      import
      type(c_ptr), intent(inout) :: handle
    end function
    integer(c_int) function lockstep_optimizer_step(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_optimizer_replayed(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int64_t) function lockstep_optimizer_steps(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    logical(c_bool) function lockstep_optimizer_sharded(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_optimizer_set_lr(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), value :: number
    end function
    type(c_group) function lockstep_fortran_group_defaults(rule, lr) bind(c)
      import
      integer(c_int), value :: rule
      real(c_double), value :: lr
    end function
    integer(c_int) function lockstep_optimizer_create(model, groups, count, options, &
        optimizer) bind(c)
      import
      type(c_ptr), value :: model
      type(c_group), intent(in) :: groups(*)
      integer(c_int), value :: count
      type(c_optimizer_options), intent(in) :: options
      type(c_ptr), intent(out) :: optimizer
    end function
    integer(c_int) function lockstep_optimizer_set_group_lr(optimizer, group, lr) bind(c)
      import
      type(c_ptr), value :: optimizer
      integer(c_int), value :: group
      real(c_double), value :: lr
    end function
    real(c_double) function lockstep_optimizer_lr(optimizer, group) bind(c)
      import
      type(c_ptr), value :: optimizer
      integer(c_int), value :: group
    end function
  end interface

contains

  type(lockstep_group) function lockstep_sgd(lr, momentum, nesterov, weight_decay, tensors) &
      result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: momentum, weight_decay
    logical, intent(in), optional :: nesterov
    integer, intent(in), optional :: tensors(:)
    group%options = lockstep_fortran_group_defaults(lockstep_rule_sgd, double(lr))
    if (present(momentum)) group%options%momentum = double(momentum)
    if (present(nesterov)) group%options%nesterov = nesterov
    if (present(weight_decay)) group%options%weight_decay = double(weight_decay)
    if (present(tensors)) group%ids = tensors - 1
  end function

  type(lockstep_group) function lockstep_adam(lr, beta1, beta2, eps, weight_decay, tensors) &
      result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: beta1, beta2, eps, weight_decay
    integer, intent(in), optional :: tensors(:)
    group%options = lockstep_fortran_group_defaults(lockstep_rule_adam, double(lr))
    if (present(beta1)) group%options%beta1 = double(beta1)
    if (present(beta2)) group%options%beta2 = double(beta2)
    if (present(eps)) group%options%eps = double(eps)
    if (present(weight_decay)) group%options%weight_decay = double(weight_decay)
    if (present(tensors)) group%ids = tensors - 1
  end function

  type(lockstep_group) function lockstep_adamw(lr, beta1, beta2, eps, weight_decay, tensors) &
      result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: beta1, beta2, eps, weight_decay
    integer, intent(in), optional :: tensors(:)
    group%options = lockstep_fortran_group_defaults(lockstep_rule_adamw, double(lr))
    if (present(beta1)) group%options%beta1 = double(beta1)
    if (present(beta2)) group%options%beta2 = double(beta2)
    if (present(eps)) group%options%eps = double(eps)
    if (present(weight_decay)) group%options%weight_decay = double(weight_decay)
    if (present(tensors)) group%ids = tensors - 1
  end function

  type(lockstep_group) function lockstep_adagrad(lr, eps, weight_decay, tensors) result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: eps, weight_decay
    integer, intent(in), optional :: tensors(:)
    group%options = lockstep_fortran_group_defaults(lockstep_rule_adagrad, double(lr))
    if (present(eps)) group%options%eps = double(eps)
    if (present(weight_decay)) group%options%weight_decay = double(weight_decay)
    if (present(tensors)) group%ids = tensors - 1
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
    integer :: i
    do i = 1, size(groups)
      records(i) = groups(i)%options
      if (allocated(groups(i)%ids)) records(i)%count = size(groups(i)%ids)
      if (records(i)%count > 0) records(i)%tensors = c_loc(groups(i)%ids)
    end do
    options = c_optimizer_options(c_sizeof(options), or_else(shard, lockstep_shard_auto), 0)
    if (present(clip)) options%clip = double(clip)
    call check(lockstep_optimizer_create(model%handle, records, size(records), options, &
        optimizer%handle), stat)
  end subroutine

  subroutine optimizer_destroy(optimizer, stat)
    class(lockstep_optimizer), intent(inout) :: optimizer
    integer, intent(out), optional :: stat
    call check(lockstep_optimizer_destroy(optimizer%handle), stat)
  end subroutine

  !> Collective. Finishes the reduction, updates and clears the gradients.
  subroutine optimizer_step(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(lockstep_optimizer_step(optimizer%handle), stat)
  end subroutine

  !> Collective. Call it after each launch of a CUDA graph that captured a step.
  subroutine optimizer_replayed(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    call check(lockstep_optimizer_replayed(optimizer%handle), stat)
  end subroutine

  integer(c_int64_t) function optimizer_steps(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    optimizer_steps = lockstep_optimizer_steps(optimizer%handle)
    call check_last(stat)
  end function

  !> Sets the rate of every group, or of one. Every rank sets the same.
  subroutine optimizer_set_lr(optimizer, lr, group, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    class(*), intent(in) :: lr
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    if (present(group)) then
      call check(lockstep_optimizer_set_group_lr(optimizer%handle, group - 1, double(lr)), stat)
    else
      call check(lockstep_optimizer_set_lr(optimizer%handle, double(lr)), stat)
    end if
  end subroutine

  real(c_double) function optimizer_lr(optimizer, group, stat) result(lr)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(in), optional :: group
    integer, intent(out), optional :: stat
    lr = lockstep_optimizer_lr(optimizer%handle, or_else(group, 1) - 1)
    call check_last(stat)
  end function

  logical function optimizer_sharded(optimizer, stat)
    class(lockstep_optimizer), intent(in) :: optimizer
    integer, intent(out), optional :: stat
    optimizer_sharded = lockstep_optimizer_sharded(optimizer%handle)
    call check_last(stat)
  end function
end module
