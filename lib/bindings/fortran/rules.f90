!> Update rules: the library's, with the formulas and defaults of PyTorch, and the caller's own.
module lockstep_rules_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_replica_m
  implicit none
  private
  public :: lockstep_group, lockstep_sgd, lockstep_adam, lockstep_adamw, lockstep_adagrad, &
      lockstep_custom_rule, lockstep_owned_tensor, lockstep_update_procedure, &
      lockstep_cost_procedure, group_to_c

  !> A whole tensor that a custom rule is to update. Its arrays are on the team's device, and are
  !> real(real64) for an f64 tensor and otherwise real(real32). lockstep_f_pointer points at them.
  type :: lockstep_owned_tensor
    integer :: id = 0
    type(lockstep_array) :: values    !< For a 16-bit tensor, its master.
    type(lockstep_array) :: gradient  !< Reduced, unscaled and clipped. It may be overwritten.
    type(lockstep_array), allocatable :: slots(:)  !< In the order of their names.
    integer(c_int64_t) :: step = 0  !< The number of this update of the tensor.
    real(c_double) :: lr = 0, weight_decay = 0
  end type

  abstract interface
    !> Updates one tensor, in order on the replica's stream, and makes no collective call.
    subroutine lockstep_update_procedure(tensor)
      import
      type(lockstep_owned_tensor), intent(in) :: tensor
    end subroutine
    !> The work that a tensor's update takes, in any unit, by which the ranks are balanced.
    real(c_double) function lockstep_cost_procedure(id)
      import
      integer, intent(in) :: id
    end function
  end interface

  !> A rule and the tensors that share it. One group may list none, and takes all the rest.
  type :: lockstep_group
    private
    type(c_group) :: options
    integer(c_int), allocatable :: ids(:)
    character(80) :: complaint = "a group must come from lockstep_sgd, lockstep_adam or the like"
    character(kind=c_char), allocatable :: slots(:)
    procedure(lockstep_update_procedure), pointer, nopass :: update => null()
    procedure(lockstep_cost_procedure), pointer, nopass :: cost => null()
  end type

contains

  !> Every rule's options, with the rule's own defaults for those that are absent.
  type(lockstep_group) function group_of(rule, lr, weight_decay, tensors, momentum, beta1, beta2, &
      eps) result(group)
    integer, intent(in) :: rule
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: weight_decay, momentum, beta1, beta2, eps
    integer, intent(in), optional :: tensors(:)
    group%options = lockstep_fortran_group_defaults(to_c_int(rule), 0.0_c_double)
    group%complaint = ""
    call take(group%options%lr, lr, "lr", group%complaint)
    call take(group%options%weight_decay, weight_decay, "weight_decay", group%complaint)
    call take(group%options%momentum, momentum, "momentum", group%complaint)
    call take(group%options%beta1, beta1, "beta1", group%complaint)
    call take(group%options%beta2, beta2, "beta2", group%complaint)
    call take(group%options%eps, eps, "eps", group%complaint)
    if (present(tensors)) group%ids = tensors - 1
  end function

  !> Stochastic gradient descent. Local; no wait; no errors.
  type(lockstep_group) function lockstep_sgd(lr, momentum, nesterov, weight_decay, tensors) &
      result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: momentum, weight_decay
    logical, intent(in), optional :: nesterov
    integer, intent(in), optional :: tensors(:)
    group = group_of(lockstep_rule_sgd, lr, weight_decay, tensors, momentum=momentum)
    if (present(nesterov)) group%options%nesterov = nesterov
  end function

  !> Adam. Local; no wait; no errors.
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

  !> Adam with decoupled weight decay. Local; no wait; no errors.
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

  !> Adagrad. Local; no wait; no errors.
  type(lockstep_group) function lockstep_adagrad(lr, eps, weight_decay, tensors) result(group)
    class(*), intent(in) :: lr
    class(*), intent(in), optional :: eps, weight_decay
    integer, intent(in), optional :: tensors(:)
    group = group_of(lockstep_rule_adagrad, lr, weight_decay, tensors, eps=eps)
  end function

  !> `slots` names the arrays to keep for each tensor, between spaces. Without `cost`, the ranks are
  !> balanced by the number of elements.
  !> Local; no wait; no errors.
  type(lockstep_group) function lockstep_custom_rule(update, lr, slots, weight_decay, cost, &
      tensors) result(group)
    procedure(lockstep_update_procedure) :: update
    class(*), intent(in) :: lr
    character(*), intent(in), optional :: slots
    class(*), intent(in), optional :: weight_decay
    procedure(lockstep_cost_procedure), optional :: cost
    integer, intent(in), optional :: tensors(:)
    group = group_of(lockstep_rule_custom, lr, weight_decay, tensors)
    group%update => update
    if (present(cost)) group%cost => cost
    if (present(slots)) group%slots = transfer(to_c(slots), c_null_char, len_trim(slots) + 1)
  end function

  !> The record points into `group`, which must last as long as the optimizer. `tensors` is the
  !> number that the replica has.
  subroutine group_to_c(group, tensors, record, complaint)
    type(lockstep_group), intent(in), target :: group
    integer, intent(in) :: tensors
    type(c_group), intent(out) :: record
    character(*), intent(inout) :: complaint
    integer :: i
    call require(group%complaint == "", group%complaint, complaint)
    record = group%options
    if (associated(group%update)) then
      record%context = c_loc(group)
      record%update = c_funloc(update_each)
      if (associated(group%cost)) record%cost = c_funloc(cost_of)
      if (allocated(group%slots)) record%slots = c_loc(group%slots)
    end if
    if (.not. allocated(group%ids)) return
    record%count = size(group%ids)
    if (record%count > 0) record%tensors = c_loc(group%ids)
    do i = 1, size(group%ids)
      call require_id(group%ids(i) + 1, tensors, complaint)
    end do
  end subroutine

  integer(c_int) function update_each(first, context) result(status) bind(c, name="")
    type(c_ptr), value :: first, context
    type(lockstep_group), pointer :: group
    type(c_owned_tensor), pointer :: record
    type(c_ptr) :: next
    call c_f_pointer(context, group)
    next = first
    do while (c_associated(next))
      call c_f_pointer(next, record)
      call group%update(owned_tensor_of(record))
      next = record%next
    end do
    status = lockstep_ok
  end function

  type(lockstep_owned_tensor) function owned_tensor_of(record) result(tensor)
    type(c_owned_tensor), intent(in) :: record
    type(c_ptr), pointer :: slots(:)
    tensor%id = record%id + 1
    tensor%values = from_row_major(record%values, record%type, record%dimensions, record%shape)
    tensor%gradient = tensor%values
    tensor%gradient%address = record%gradient
    allocate (tensor%slots(record%slot_count), source=tensor%values)
    if (record%slot_count > 0) then
      call c_f_pointer(record%slots, slots, [record%slot_count])
      tensor%slots%address = slots
    end if
    tensor%step = record%step
    tensor%lr = record%lr
    tensor%weight_decay = record%weight_decay
  end function

  real(c_double) function cost_of(id, context) bind(c, name="")
    integer(c_int), value :: id
    type(c_ptr), value :: context
    type(lockstep_group), pointer :: group
    call c_f_pointer(context, group)
    cost_of = group%cost(id + 1)
  end function
end module
