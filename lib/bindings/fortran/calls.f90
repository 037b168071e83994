!> What every procedure is made of: `stat`, and conversions to and from C.
module lockstep_calls_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  implicit none

  interface
    type(c_ptr) function c_dtype_name(number) bind(c, name="lockstep_dtype_name")
      import
      integer(c_int), value :: number
    end function
    type(c_ptr) function c_device_name(number) bind(c, name="lockstep_device_name")
      import
      integer(c_int), value :: number
    end function
    type(c_ptr) function c_transport_name(number) bind(c, name="lockstep_transport_name")
      import
      integer(c_int), value :: number
    end function
    type(c_ptr) function c_reason_name(number) bind(c, name="lockstep_reason_name")
      import
      integer(c_int), value :: number
    end function
    integer(c_int) function lockstep_last_status() bind(c)
      import
    end function
    type(c_ptr) function c_last_message() bind(c, name="lockstep_last_message")
      import
    end function
    integer(c_int) function lockstep_raise(status, message) bind(c)
      import
      integer(c_int), value :: status
      character(kind=c_char), intent(in) :: message(*)
    end function
    integer(c_int64_t) function c_dtype_size(type) bind(c, name="lockstep_dtype_size")
      import
      integer(c_int), value :: type
    end function
    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  !> Hands a status to a caller who has asked for it. For any other, a failure ends the program.
  subroutine check(status, stat)
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat
    character(:), allocatable :: message
    if (present(stat)) then
      stat = status
    else if (status /= lockstep_ok) then
      message = lockstep_last_message()
      error stop message
    end if
  end subroutine

  !> The same after an accessor.
  subroutine check_last(stat)
    integer, intent(out), optional :: stat
    call check(lockstep_last_status(), stat)
  end subroutine

  !> Whether the last call of the C API has failed, which it then reports.
  logical function failed(stat)
    integer, intent(out), optional :: stat
    failed = lockstep_last_status() /= lockstep_ok
    call check_last(stat)
  end function

  !> Reports a bad argument if `wrong`, which it returns.
  logical function refused(wrong, message, stat)
    logical, intent(in) :: wrong
    character(*), intent(in) :: message
    integer, intent(out), optional :: stat
    refused = wrong
    if (present(stat)) stat = lockstep_ok
    if (wrong) call check(lockstep_raise(lockstep_error_invalid_argument, to_c(message)), stat)
  end function

  !> Drops trailing blanks, as OPEN does from a file's name.
  pure function to_c(text)
    character(*), intent(in) :: text
    character(len_trim(text) + 1) :: to_c
    to_c = trim(text) // c_null_char
  end function

  function from_c(address) result(text)
    type(c_ptr), intent(in) :: address
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    text = ""
    if (.not. c_associated(address)) return
    call c_f_pointer(address, letters, [strlen(address)])
    text = transfer(letters, repeat(" ", size(letters, kind=c_size_t)))
  end function

  !> Fortran converts no argument, and a literal or a loop counter is seldom 64 bits wide.
  integer(c_int64_t) function wide(number)
    class(*), intent(in) :: number
    select type (number)
    type is (integer(c_int8_t))
      wide = number
    type is (integer(c_int16_t))
      wide = number
    type is (integer(c_int32_t))
      wide = number
    type is (integer(c_int64_t))
      wide = number
    class default
      error stop "lockstep: an argument that must be a number, or a whole number, is not one"
    end select
  end function

  !> The same for a rate, a loss or a time.
  real(c_double) function double(number)
    class(*), intent(in) :: number
    select type (number)
    type is (real(c_float))
      double = number
    type is (real(c_double))
      double = number
    class default
      double = real(wide(number), c_double)
    end select
  end function

  !> Uses no WRITE, since the caller may be within one.
  pure recursive function decimal(number) result(text)
    integer(c_int64_t), intent(in) :: number
    character(:), allocatable :: text
    text = achar(iachar("0") + abs(mod(number, 10_c_int64_t)))
    if (number / 10 /= 0) then
      text = decimal(number / 10) // text
    else if (number < 0) then
      text = "-" // text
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

  !> The message of this thread's last failed call.
  function lockstep_last_message() result(text)
    character(:), allocatable :: text
    text = from_c(c_last_message())
  end function

  !> Bytes in one element.
  integer(c_int64_t) function lockstep_dtype_size(type, stat)
    integer, intent(in) :: type
    integer, intent(out), optional :: stat
    lockstep_dtype_size = c_dtype_size(type)
    call check_last(stat)
  end function

  function lockstep_dtype_name(type, stat) result(text)
    integer, intent(in) :: type
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_dtype_name(type))
    call check_last(stat)
  end function

  function lockstep_device_name(device, stat) result(text)
    integer, intent(in) :: device
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_device_name(device))
    call check_last(stat)
  end function

  function lockstep_transport_name(transport, stat) result(text)
    integer, intent(in) :: transport
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_transport_name(transport))
    call check_last(stat)
  end function

  function lockstep_reason_name(reason, stat) result(text)
    integer, intent(in) :: reason
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_reason_name(reason))
    call check_last(stat)
  end function
end module
