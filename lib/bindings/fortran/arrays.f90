!> Arrays as the library sees them: an address, a type and a shape.
module lockstep_arrays_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_calls_m
  implicit none
  private
  public :: lockstep_array, array_of, lockstep_f_pointer, from_row_major, row_major, elements, &
      bytes, require_usable, unusable, count_unless

  integer, parameter, public :: max_dimensions = 16

  enum, bind(c)
    enumerator :: usable, not_contiguous, not_numeric, bare_pointer, no_size, not_allocated, &
        too_many_dimensions
  end enum

  !> Host or device memory that it does not own. Any array argument may be one of these.
  type, bind(c) :: lockstep_array
    !> Tells this type from others. A compiler that finds no `lockstep_array` for its argument tries
    !> to set this component instead, so its name is what the error message shows.
    integer(c_int64_t), private :: pass_a_target_variable_not_an_expression = &
        int(z"4c6f636b73746570", c_int64_t)
    type(c_ptr) :: address = c_null_ptr
    integer(c_int) :: type = lockstep_f32
    integer(c_int) :: rank = 0
    integer(c_int), private :: flaw = usable
    integer(c_int64_t) :: shape(max_dimensions) = 0  !< Its first `rank` elements.
  end type

  !> `lockstep_array(x)`, or `lockstep_array(address, type, shape)`. A complex `x` counts as real,
  !> with a first extent of 2, and a logical one as integers of its width. Calls that keep an
  !> address take nothing else: only a bind(c) procedure is sure to see a section such as
  !> `cells%density` itself, and not a temporary copy.
  !>
  !> The dummy arguments are pointers, so the compiler accepts only a pointer or a variable with the
  !> `target` attribute. The address of an expression would be that of a temporary.
  !> Local; no wait; no errors.
  interface lockstep_array
    type(lockstep_array) function lockstep_fortran_target_f32(data) bind(c)
      import
      real(c_float), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_f64(data) bind(c)
      import
      real(c_double), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_c32(data) bind(c)
      import
      complex(c_float_complex), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_c64(data) bind(c)
      import
      complex(c_double_complex), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_i8(data) bind(c)
      import
      integer(c_int8_t), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_i16(data) bind(c)
      import
      integer(c_int16_t), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_i32(data) bind(c)
      import
      integer(c_int32_t), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_i64(data) bind(c)
      import
      integer(c_int64_t), pointer, intent(in) :: data(..)
    end function
    type(lockstep_array) function lockstep_fortran_target_bool(data) bind(c)
      import
      logical(c_bool), pointer, intent(in) :: data(..)
    end function
    module procedure at_address, at_address_wide, same_array
    module procedure short_logical_target, logical_target, long_logical_target
  end interface

  interface
    pure type(lockstep_array) function lockstep_fortran_describe_logical(data) bind(c)
      import
      type(*), dimension(..), target, intent(in) :: data
    end function
  end interface

  !> For this library's own calls, which use an argument of any type only until they return.
  interface array_of
    type(lockstep_array) function lockstep_fortran_describe(data) bind(c)
      import
      type(*), dimension(..), target :: data
    end function
  end interface

  !> Points a Fortran pointer of the array's type at it. One of rank 1 may see any shape, flat.
  !> Local; no wait; fails here: invalid_argument.
  interface lockstep_f_pointer
    module procedure point_f32, point_f64, point_i32, point_i64
  end interface

contains

  pure type(lockstep_array) function at_address(address, type, shape) result(array)
    type(c_ptr), intent(in) :: address
    integer, intent(in) :: type
    integer(c_int32_t), intent(in) :: shape(:)
    array = at_address_wide(address, type, int(shape, c_int64_t))
  end function

  pure type(lockstep_array) function at_address_wide(address, type, shape) result(array)
    type(c_ptr), intent(in) :: address
    integer, intent(in) :: type
    integer(c_int64_t), intent(in) :: shape(:)
    array%address = address
    array%type = type
    if (size(shape) > max_dimensions) then
      array%flaw = too_many_dimensions
    else
      array%rank = size(shape)
      array%shape(:array%rank) = shape
      if (any(shape < 0)) array%flaw = no_size
    end if
  end function

  pure type(lockstep_array) function same_array(data) result(array)
    type(lockstep_array), intent(in) :: data
    array = data
  end function

  pure type(lockstep_array) function short_logical_target(data) result(array)
    logical(2), pointer, intent(in) :: data(..)
    array%flaw = not_allocated
    if (associated(data)) array = lockstep_fortran_describe_logical(data)
  end function

  pure type(lockstep_array) function logical_target(data) result(array)
    logical(4), pointer, intent(in) :: data(..)
    array%flaw = not_allocated
    if (associated(data)) array = lockstep_fortran_describe_logical(data)
  end function

  pure type(lockstep_array) function long_logical_target(data) result(array)
    logical(8), pointer, intent(in) :: data(..)
    array%flaw = not_allocated
    if (associated(data)) array = lockstep_fortran_describe_logical(data)
  end function

  !> From a shape in the C API's form.
  type(lockstep_array) function from_row_major(address, type, rank, shape) result(array)
    type(c_ptr), intent(in) :: address, shape
    class(*), intent(in) :: type, rank
    integer(c_int64_t), pointer :: extents(:)
    array%address = address
    array%type = to_c_int(type)
    array%rank = to_c_int(rank)
    if (array%rank == 0) return
    call c_f_pointer(shape, extents, [array%rank])
    array%shape(:array%rank) = extents(array%rank:1:-1)
  end function

  pure function row_major(array) result(extents)
    type(lockstep_array), intent(in) :: array
    integer(c_int64_t) :: extents(max_dimensions)
    extents = 0
    extents(:array%rank) = array%shape(array%rank:1:-1)
  end function

  pure integer(c_int64_t) function elements(array)
    type(lockstep_array), intent(in) :: array
    elements = product(array%shape(:array%rank))
  end function

  !> Negative if its type is not valid.
  integer(c_int64_t) function bytes(array)
    type(lockstep_array), intent(in) :: array
    bytes = elements(array) * c_dtype_size(array%type)
  end function

  !> Complains, of the `argument` by name, if the library cannot take an array.
  pure subroutine require_usable(array, argument, complaint)
    type(lockstep_array), intent(in) :: array
    character(*), intent(in) :: argument
    character(*), intent(inout) :: complaint
    character(120) :: text
    select case (array%flaw)
    case (not_contiguous)
      text = "is not contiguous; pass a whole array, or a section without gaps"
    case (not_numeric)  ! flang describes a c_ptr as it does any derived type.
      text = "is not a real, complex or integer array of up to 64 bits; " // &
          "for a bare c_ptr, pass lockstep_array(address, type, shape)"
    case (bare_pointer)
      text = "is a bare c_ptr; pass lockstep_array(address, type, shape)"
    case (no_size)
      text = "has an assumed size or a negative extent; state its size, as in x(:, :n)"
    case (not_allocated)
      text = "is not allocated"
    case (too_many_dimensions)
      text = "has more than 16 dimensions"
    case default
      return
    end select
    call require(.false., argument // " " // text, complaint)
  end subroutine

  !> The count to give a collective call. After a complaint it is one that the library refuses, and
  !> so the other ranks fail too, instead of pairing their call with this rank's next one.
  integer(c_int64_t) function count_unless(complaint, array) result(count)
    character(*), intent(in) :: complaint
    type(lockstep_array), intent(in) :: array
    count = merge(elements(array), -1_c_int64_t, complaint == "")
  end function

  !> Whether an argument has a flaw, which it then reports.
  logical function unusable(array, argument, stat)
    type(lockstep_array), intent(in) :: array
    character(*), intent(in) :: argument
    integer, intent(out), optional :: stat
    character(complaint_length) :: complaint
    complaint = ""
    call require_usable(array, argument, complaint)
    unusable = refused(complaint, stat)
  end function

  !> Whether a pointer of this type and rank cannot see an array, which it then reports.
  logical function misfit(array, type, rank, stat)
    type(lockstep_array), intent(in) :: array
    integer, intent(in) :: type, rank
    integer, intent(out), optional :: stat
    type(c_ptr) :: name
    misfit = .true.
    if (unusable(array, "the array", stat)) return
    name = c_dtype_name(array%type)
    if (failed(stat)) return
    misfit = array%type /= type .or. (rank /= 1 .and. rank /= array%rank) .or. rank > 7
    if (misfit) misfit = refused("the pointer does not fit an " // from_c(name) // &
        " array of rank " // trim(decimal(int(array%rank))) // &
        "; give it that type, and rank 1 or the array's, up to 7", stat)
  end function

  subroutine point_f32(array, view, stat)
    integer, parameter :: type = lockstep_f32
    real(c_float), pointer, intent(out) :: view(..)
    include "point.inc"
  end subroutine

  subroutine point_f64(array, view, stat)
    integer, parameter :: type = lockstep_f64
    real(c_double), pointer, intent(out) :: view(..)
    include "point.inc"
  end subroutine

  subroutine point_i32(array, view, stat)
    integer, parameter :: type = lockstep_i32
    integer(c_int32_t), pointer, intent(out) :: view(..)
    include "point.inc"
  end subroutine

  subroutine point_i64(array, view, stat)
    integer, parameter :: type = lockstep_i64
    integer(c_int64_t), pointer, intent(out) :: view(..)
    include "point.inc"
  end subroutine
end module
