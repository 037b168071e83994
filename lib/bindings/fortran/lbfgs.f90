!> L-BFGS by reverse communication:
!>
!>     do while (lbfgs%next())
!>       call evaluate()  ! This rank's grains: begin, add_loss, ready
!>       call lbfgs%step(accepted)
!>     end do
module lockstep_lbfgs_m
  use, intrinsic :: iso_c_binding
  use, intrinsic :: ieee_arithmetic, only: ieee_value, ieee_positive_inf
  use lockstep_constants_m
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_replica_m
  implicit none
  private
  public :: lockstep_lbfgs, lockstep_lbfgs_status_name

  !> Minimises a replica's loss by L-BFGS.
  type :: lockstep_lbfgs
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
    integer, private :: tensors = huge(0)
  contains
    procedure :: create => lbfgs_create
    procedure :: destroy => lbfgs_destroy
    procedure :: set_bounds => lbfgs_set_bounds
    procedure :: set_element_bounds => lbfgs_set_element_bounds
    procedure :: next => lbfgs_next
    procedure :: step => lbfgs_step
    procedure :: restart => lbfgs_restart
    procedure :: status => lbfgs_status
    procedure :: loss => lbfgs_loss
    procedure :: iterations => lbfgs_iterations
    procedure :: evaluations => lbfgs_evaluations
  end type

contains

  !> It takes the place of an optimizer.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory.
  subroutine lbfgs_create(lbfgs, model, history, gradient_tolerance, loss_tolerance, first_move, &
      max_trials, stat)
    class(lockstep_lbfgs), intent(out) :: lbfgs
    class(lockstep_replica), intent(in) :: model
    class(*), intent(in), optional :: history, gradient_tolerance, loss_tolerance, first_move, &
        max_trials
    integer, intent(out), optional :: stat
    type(c_lbfgs_options) :: options
    character(complaint_length) :: complaint
    lbfgs%tensors = model%size(stat)
    if (lbfgs%tensors < 0) return
    complaint = ""
    options = lockstep_fortran_lbfgs_defaults()
    call take(options%history, history, "history", complaint)
    call take(options%gradient_tolerance, gradient_tolerance, "gradient_tolerance", complaint)
    call take(options%loss_tolerance, loss_tolerance, "loss_tolerance", complaint)
    call take(options%first_move, first_move, "first_move", complaint)
    call take(options%max_trials, max_trials, "max_trials", complaint)
    if (complaint /= "") options%size = 0  ! The library refuses that on every rank.
    call check_explained(c_lbfgs_create(model%handle, options, lbfgs%handle), complaint, stat)
  end subroutine

  !> Ends the minimiser.
  !> Collective; waits for the ranks only if the team ends with it; fails on all: mismatch.
  subroutine lbfgs_destroy(lbfgs, stat)
    class(lockstep_lbfgs), intent(inout) :: lbfgs
    integer, intent(out), optional :: stat
    call check(c_lbfgs_destroy(lbfgs%handle), stat)
  end subroutine

  !> Keeps every element of a parameter between two numbers. An absent one is no bound.
  !> Collective, between steps; waits for the ranks;
  !> fails on all: invalid_argument, invalid_state, mismatch.
  subroutine lbfgs_set_bounds(lbfgs, id, lower, upper, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(in) :: id
    class(*), intent(in), optional :: lower, upper
    integer, intent(out), optional :: stat
    real(c_double) :: least, most
    character(complaint_length) :: complaint
    complaint = ""
    most = ieee_value(most, ieee_positive_inf)
    least = -most
    call require_id(id, lbfgs%tensors, complaint)
    call take(least, lower, "lower", complaint)
    call take(most, upper, "upper", complaint)
    ! The library refuses a negative id on every rank.
    call check_explained(c_lbfgs_set_bounds(lbfgs%handle, merge(id - 1, -1, complaint == ""), &
        least, most), complaint, stat)
  end subroutine

  !> The same with two arrays of the parameter's type and size.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, invalid_state, mismatch.
  subroutine lbfgs_set_element_bounds(lbfgs, id, lower, upper, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(in) :: id
    type(*), dimension(..), target :: lower, upper
    integer, intent(out), optional :: stat
    type(lockstep_array) :: least, most
    character(complaint_length) :: complaint
    complaint = ""
    least = array_of(lower)
    most = array_of(upper)
    call require_id(id, lbfgs%tensors, complaint)
    call require_usable(least, "`lower`", complaint)
    call require_usable(most, "`upper`", complaint)
    call require(least%type == most%type .and. elements(least) == elements(most), &
        "`lower` and `upper` must have one type and size", complaint)
    call check_explained(c_lbfgs_set_element_bounds(lbfgs%handle, id - 1, least%address, &
        most%address, count_unless(complaint, least), least%type), complaint, stat)
  end subroutine

  !> Puts the next point to evaluate into the parameters. Once it is done, it puts the best point
  !> there and returns .false. A compiler may skip a function within a longer logical expression, or
  !> call it first, so let it stand alone.
  !> Collective, between steps; waits for the ranks and the stream; fails on all: invalid_state.
  logical function lbfgs_next(lbfgs, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(out), optional :: stat
    logical(c_bool) :: more
    call check(c_lbfgs_next(lbfgs%handle, more), stat)
    lbfgs_next = more
  end function

  !> Takes that point's loss and gradient, and says whether it has accepted the point.
  !> Collective; waits for the ranks and the stream; fails on all: invalid_state, not_finite;
  !> fails here: unsupported.
  subroutine lbfgs_step(lbfgs, accepted, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    logical, intent(out), optional :: accepted
    integer, intent(out), optional :: stat
    logical(c_bool) :: answer
    call check(c_lbfgs_step(lbfgs%handle, answer), stat)
    if (present(accepted)) accepted = answer
  end subroutine

  !> Forgets the history. Call it on every rank when the loss becomes another function.
  !> Local; no wait; no errors.
  subroutine lbfgs_restart(lbfgs, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(out), optional :: stat
    call check(c_lbfgs_restart(lbfgs%handle), stat)
  end subroutine

  !> Why `next` last found no more points, or that it is still running.
  !> Local; no wait; no errors.
  integer function lbfgs_status(lbfgs, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(out), optional :: stat
    lbfgs_status = c_lbfgs_status(lbfgs%handle)
    call check_last(stat)
  end function

  !> The loss at the last accepted point. Local; no wait; no errors.
  real(c_double) function lbfgs_loss(lbfgs, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(out), optional :: stat
    lbfgs_loss = c_lbfgs_loss(lbfgs%handle)
    call check_last(stat)
  end function

  !> The points that have been accepted, after the first. Local; no wait; no errors.
  integer(c_int64_t) function lbfgs_iterations(lbfgs, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(out), optional :: stat
    lbfgs_iterations = c_lbfgs_iterations(lbfgs%handle)
    call check_last(stat)
  end function

  !> The points that have been evaluated. Local; no wait; no errors.
  integer(c_int64_t) function lbfgs_evaluations(lbfgs, stat)
    class(lockstep_lbfgs), intent(in) :: lbfgs
    integer, intent(out), optional :: stat
    lbfgs_evaluations = c_lbfgs_evaluations(lbfgs%handle)
    call check_last(stat)
  end function

  !> The name of a status of L-BFGS, such as "stalled".
  !> Local; no wait; fails here: invalid_argument.
  function lockstep_lbfgs_status_name(status, stat) result(text)
    integer, intent(in) :: status
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_lbfgs_status_name(status))
    call check_last(stat)
  end function
end module
