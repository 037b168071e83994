!> What every procedure is made of: `stat`, and conversions to and from C.
module lockstep_calls_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_c_m
  implicit none

  !> Why the module refuses an argument; blank if it does not. Strings that are made on the way
  !> through a call have a fixed or a stated length, since gfortran keeps the length of an
  !> allocatable result in a static variable, which threads would share.
  integer, parameter :: complaint_length = 1200

  !> Fortran converts no argument, and a literal or a loop counter is seldom 64 bits wide. So
  !> numbers come as `class(*)`: `take` converts one that is present, or complains of its type.
  interface take
    module procedure take_integer, take_real
  end interface

  ! What glue.c and the C library offer.
  interface
    pure integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
    type(c_checkpoint_options) function lockstep_fortran_checkpoint_defaults() bind(c)
      import
    end function
    type(c_stop_options) function lockstep_fortran_stop_defaults() bind(c)
      import
    end function
    type(c_export_options) function lockstep_fortran_export_defaults() bind(c)
      import
    end function
    type(c_plateau_options) function lockstep_fortran_plateau_defaults() bind(c)
      import
    end function
    type(c_lbfgs_options) function lockstep_fortran_lbfgs_defaults() bind(c)
      import
    end function
    type(c_schedule) function lockstep_fortran_schedule_defaults(kind) bind(c)
      import
      integer(c_int), value :: kind
    end function
    type(c_group) function lockstep_fortran_group_defaults(rule, lr) bind(c)
      import
      integer(c_int), value :: rule
      real(c_double), value :: lr
    end function
    type(c_replica_options) function lockstep_fortran_replica_defaults() bind(c)
      import
    end function
    integer(c_int) function lockstep_fortran_team_create(comm, parent, device, gpu, transport, &
        abort_when_stuck, timeout, trace, team) bind(c)
      import
      integer(c_int), value :: comm
      integer(c_int), intent(in), optional :: parent, device, gpu, transport
      logical(c_bool), intent(in), optional :: abort_when_stuck
      real(c_double), value :: timeout
      character(kind=c_char), intent(in), optional :: trace(*)
      type(c_ptr), intent(out) :: team
    end function
  end interface

contains

  pure integer function c_length(address)
    type(c_ptr), intent(in) :: address
    c_length = 0
    if (c_associated(address)) c_length = int(strlen(address))
  end function

  function from_c(address) result(text)
    type(c_ptr), intent(in) :: address
    character(c_length(address)) :: text
    character(kind=c_char), pointer :: letters(:)
    if (len(text) == 0) return
    call c_f_pointer(address, letters, [len(text)])
    text = transfer(letters, text)
  end function

  !> The message of this thread's last failed call. Local; no wait; no errors.
  function lockstep_last_message() result(text)
    character(c_length(c_last_message())) :: text
    text = from_c(c_last_message())
  end function

  !> Hands a status to a caller who has asked for it. For any other, a failure ends the program.
  subroutine check(status, stat)
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat
    if (present(stat)) then
      stat = status
    else if (status /= lockstep_ok) then
      error stop lockstep_last_message()
    end if
  end subroutine

  !> The same for a collective call that was made to fail, so that the other ranks would learn of a
  !> `complaint`. This rank's message is then the complaint.
  subroutine check_explained(status, complaint, stat)
    integer(c_int), intent(in) :: status
    character(*), intent(in) :: complaint
    integer, intent(out), optional :: stat
    if (status == lockstep_ok .or. complaint == "") then
      call check(status, stat)
    else
      call check(c_raise(status, to_c(complaint)), stat)
    end if
  end subroutine

  !> The same after an accessor.
  subroutine check_last(stat)
    integer, intent(out), optional :: stat
    call check(c_last_status(), stat)
  end subroutine

  !> Whether the last call of the C API has failed, which it then reports.
  logical function failed(stat)
    integer, intent(out), optional :: stat
    failed = c_last_status() /= lockstep_ok
    call check_last(stat)
  end function

  !> Whether there is a complaint, which it then reports as a bad argument.
  logical function refused(complaint, stat)
    character(*), intent(in) :: complaint
    integer, intent(out), optional :: stat
    refused = complaint /= ""
    if (present(stat)) stat = lockstep_ok
    if (refused) call check(c_raise(lockstep_error_invalid_argument, to_c(complaint)), stat)
  end function

  !> Keeps the first complaint.
  pure subroutine require(holds, otherwise, complaint)
    logical, intent(in) :: holds
    character(*), intent(in) :: otherwise
    character(*), intent(inout) :: complaint
    if (holds) return
    if (complaint == "") complaint = otherwise
  end subroutine

  !> Drops trailing blanks, as OPEN does from a file's name.
  pure function to_c(text)
    character(*), intent(in) :: text
    character(len_trim(text) + 1) :: to_c
    to_c = trim(text) // c_null_char
  end function

  subroutine take_integer(value, number, name, complaint)
    integer(c_int64_t), intent(inout) :: value
    class(*), intent(in), optional :: number
    character(*), intent(in) :: name
    character(*), intent(inout) :: complaint
    if (.not. present(number)) return
    select type (number)
    type is (integer(c_int8_t))
      value = number
    type is (integer(c_int16_t))
      value = number
    type is (integer(c_int32_t))
      value = number
    type is (integer(c_int64_t))
      value = number
    class default
      call require(.false., "`" // name // "` must be an integer of up to 64 bits", complaint)
    end select
  end subroutine

  subroutine take_real(value, number, name, complaint)
    real(c_double), intent(inout) :: value
    class(*), intent(in), optional :: number
    character(*), intent(in) :: name
    character(*), intent(inout) :: complaint
    integer(c_int64_t) :: whole
    character :: not_whole
    if (.not. present(number)) return
    select type (number)
    type is (real(c_float))
      value = number
    type is (real(c_double))
      value = number
    class default
      whole = 0
      not_whole = ""
      call take_integer(whole, number, name, not_whole)
      value = real(whole, c_double)
      call require(not_whole == "", "`" // name // "` must be a real or an integer of up to " // &
          "64 bits", complaint)
    end select
  end subroutine

  !> Whether a number has the wrong type, which it then reports. If not, it sets `value`.
  logical function not_integer(value, number, name, stat)
    integer(c_int64_t), intent(out) :: value
    class(*), intent(in) :: number
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    character(complaint_length) :: complaint
    complaint = ""
    call take(value, number, name, complaint)
    not_integer = refused(complaint, stat)
  end function

  logical function not_real(value, number, name, stat)
    real(c_double), intent(out) :: value
    class(*), intent(in) :: number
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    character(complaint_length) :: complaint
    complaint = ""
    call take(value, number, name, complaint)
    not_real = refused(complaint, stat)
  end function

  !> Padded with blanks. Uses no WRITE, since the caller may be within one.
  pure recursive character(11) function decimal(number) result(text)
    integer, intent(in) :: number
    text = achar(iachar("0") + abs(mod(number, 10)))
    if (number / 10 /= 0) then
      text = trim(decimal(number / 10)) // text(1:1)
    else if (number < 0) then
      text = "-" // text(1:1)
    end if
  end function

  pure integer(c_intptr_t) function or_default(stream)
    integer(c_intptr_t), intent(in), optional :: stream
    or_default = 0
    if (present(stream)) or_default = stream
  end function

  pure integer function or_else(number, default)
    integer, intent(in), optional :: number
    integer, intent(in) :: default
    or_else = default
    if (present(number)) or_else = number
  end function

  !> Bytes in one element. Local; no wait; fails here: invalid_argument.
  integer(c_int64_t) function lockstep_dtype_size(type, stat)
    integer, intent(in) :: type
    integer, intent(out), optional :: stat
    lockstep_dtype_size = c_dtype_size(type)
    call check_last(stat)
  end function

  !> A type's name, such as "f32". Local; no wait; fails here: invalid_argument.
  function lockstep_dtype_name(type, stat) result(text)
    integer, intent(in) :: type
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_dtype_name(type))
    call check_last(stat)
  end function

  !> A kind of device's name, such as "cuda". Local; no wait; fails here: invalid_argument.
  function lockstep_device_name(device, stat) result(text)
    integer, intent(in) :: device
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_device_name(device))
    call check_last(stat)
  end function

  !> A transport's name, such as "nccl". Local; no wait; fails here: invalid_argument.
  function lockstep_transport_name(transport, stat) result(text)
    integer, intent(in) :: transport
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_transport_name(transport))
    call check_last(stat)
  end function

  !> The name of a way to reduce, such as "allreduce".
  !> Local; no wait; fails here: invalid_argument.
  function lockstep_reduce_method_name(method, stat) result(text)
    integer, intent(in) :: method
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_reduce_method_name(method))
    call check_last(stat)
  end function

  !> The name of a reason to stop, such as "signal".
  !> Local; no wait; fails here: invalid_argument.
  function lockstep_reason_name(reason, stat) result(text)
    integer, intent(in) :: reason
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_reason_name(reason))
    call check_last(stat)
  end function
end module
