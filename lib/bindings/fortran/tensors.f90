!> Descriptions of the tensors of a replica.
module lockstep_tensors_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_calls_m
  use lockstep_arrays_m
  implicit none
  private
  public :: lockstep_tensor, lockstep_parameter, lockstep_buffer, lockstep_table, &
      lockstep_rank_state
  public :: tensor_to_c, tensor_from_c, require_usable_tensor

  !> The description of one tensor. Make one with `lockstep_parameter` or the like.
  type :: lockstep_tensor
    integer :: kind = lockstep_kind_parameter
    !> Longer than the limit, so that the library sees a name that is too long as such.
    character(1032) :: name = ""
    !> With a null address, the library allocates it.
    type(lockstep_array) :: values
    integer :: gradient_type = lockstep_f32  !< The tensor's own, or f32 for a 16-bit tensor.
    type(lockstep_array) :: gradient = lockstep_array()
    integer(c_int64_t) :: max_rows = 0  !< A table's row is what its last index selects.
    logical :: frozen = .false.
    integer :: uses = 1  !< How many times a grain makes it ready.
    character(80), private :: complaint = ""
  end type

  !> A trained tensor with a dense gradient. Give a type and a shape, or the array to adopt.
  !> Local; no wait; no errors.
  interface lockstep_parameter
    module procedure new_parameter, new_parameter_wide, adopted_parameter
  end interface
  !> A tensor that is saved and never trained. Give a type and a shape, or the array to adopt.
  !> Local; no wait; no errors.
  interface lockstep_buffer
    module procedure new_buffer, new_buffer_wide, adopted_buffer
  end interface
  !> A trained tensor whose gradient has at most `max_rows` rows a rank and a step, or any number if
  !> that is 0. Give a type and a shape, or the array to adopt.
  !> Local; no wait; no errors.
  interface lockstep_table
    module procedure new_table, new_table_wide, adopted_table
  end interface
  !> A tensor that each rank saves for itself. Give a type and a shape, or the array to adopt.
  !> Local; no wait; no errors.
  interface lockstep_rank_state
    module procedure new_rank_state, new_rank_state_wide, adopted_rank_state
  end interface

contains

  type(lockstep_tensor) function new_parameter(name, type, shape) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int32_t), intent(in) :: shape(:)
    tensor = adopted_parameter(name, lockstep_array(c_null_ptr, type, shape))
  end function

  type(lockstep_tensor) function new_parameter_wide(name, type, shape) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int64_t), intent(in) :: shape(:)
    tensor = adopted_parameter(name, lockstep_array(c_null_ptr, type, shape))
  end function

  type(lockstep_tensor) function adopted_parameter(name, values, gradient) result(tensor)
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: values
    type(lockstep_array), intent(in), optional :: gradient
    tensor = lockstep_tensor(lockstep_kind_parameter, name, values, values%type)
    if (.not. present(gradient)) return
    tensor%gradient = gradient
    tensor%gradient_type = gradient%type
  end function

  type(lockstep_tensor) function new_buffer(name, type, shape) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int32_t), intent(in) :: shape(:)
    tensor = adopted_buffer(name, lockstep_array(c_null_ptr, type, shape))
  end function

  type(lockstep_tensor) function new_buffer_wide(name, type, shape) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int64_t), intent(in) :: shape(:)
    tensor = adopted_buffer(name, lockstep_array(c_null_ptr, type, shape))
  end function

  type(lockstep_tensor) function adopted_buffer(name, values) result(tensor)
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: values
    tensor = lockstep_tensor(lockstep_kind_buffer, name, values, values%type)
  end function

  type(lockstep_tensor) function new_table(name, type, shape, max_rows) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int32_t), intent(in) :: shape(:)
    class(*), intent(in) :: max_rows
    tensor = adopted_table(name, lockstep_array(c_null_ptr, type, shape), max_rows)
  end function

  type(lockstep_tensor) function new_table_wide(name, type, shape, max_rows) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int64_t), intent(in) :: shape(:)
    class(*), intent(in) :: max_rows
    tensor = adopted_table(name, lockstep_array(c_null_ptr, type, shape), max_rows)
  end function

  type(lockstep_tensor) function adopted_table(name, values, max_rows) result(tensor)
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: values
    class(*), intent(in) :: max_rows
    tensor = lockstep_tensor(lockstep_kind_table, name, values, values%type)
    call take(tensor%max_rows, max_rows, "max_rows", tensor%complaint)
  end function

  type(lockstep_tensor) function new_rank_state(name, type, shape) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int32_t), intent(in) :: shape(:)
    tensor = adopted_rank_state(name, lockstep_array(c_null_ptr, type, shape))
  end function

  type(lockstep_tensor) function new_rank_state_wide(name, type, shape) result(tensor)
    character(*), intent(in) :: name
    integer, intent(in) :: type
    integer(c_int64_t), intent(in) :: shape(:)
    tensor = adopted_rank_state(name, lockstep_array(c_null_ptr, type, shape))
  end function

  type(lockstep_tensor) function adopted_rank_state(name, values) result(tensor)
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: values
    tensor = lockstep_tensor(lockstep_kind_rank_state, name, values, values%type)
  end function

  subroutine require_usable_tensor(tensor, complaint)
    type(lockstep_tensor), intent(in) :: tensor
    character(*), intent(inout) :: complaint
    character(len_trim(tensor%name) + len('tensor ""')) :: it
    it = 'tensor "' // trim(tensor%name) // '"'
    call require(tensor%complaint == "", it // ": " // tensor%complaint, complaint)
    call require_usable(tensor%values, it, complaint)
    call require_usable(tensor%gradient, it // " has a gradient that", complaint)
    if (c_associated(tensor%gradient%address)) then
      call require(elements(tensor%gradient) == elements(tensor%values), &
          it // " has a gradient of another size", complaint)
      call require(tensor%gradient%type == tensor%gradient_type, &
          it // " has a gradient of another type", complaint)
    end if
  end subroutine

  !> The result points into `name` and `shape`, which it fills.
  type(c_tensor) function tensor_to_c(tensor, name, shape) result(record)
    type(lockstep_tensor), intent(in) :: tensor
    character(*), intent(out), target :: name
    integer(c_int64_t), intent(out), target :: shape(size(tensor%values%shape))
    name = to_c(tensor%name)
    shape = row_major(tensor%values)
    record = c_tensor(c_sizeof(record), tensor%kind, tensor%values%type, c_loc(name), &
        c_loc(shape), tensor%values%rank, tensor%gradient_type, tensor%values%address, &
        tensor%gradient%address, tensor%max_rows, tensor%frozen, tensor%uses)
  end function

  type(lockstep_tensor) function tensor_from_c(record) result(tensor)
    type(c_tensor), intent(in) :: record
    tensor%kind = record%kind
    tensor%name = from_c(record%name)
    tensor%values = from_row_major(record%values, record%type, record%dimensions, record%shape)
    tensor%gradient_type = record%gradient_type
    tensor%gradient = from_row_major(record%gradient, record%gradient_type, record%dimensions, &
        record%shape)
    tensor%max_rows = record%max_rows
    tensor%frozen = record%frozen
    tensor%uses = record%uses
  end function
end module
