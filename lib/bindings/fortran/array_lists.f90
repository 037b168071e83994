!> An argument that is one array, or several as in `[lockstep_array(u), lockstep_array(v)]`.
module lockstep_array_lists_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  use lockstep_arrays_m
  implicit none
  private
  public :: array_list, take_arrays

  !> The records point into `shapes`.
  type :: array_list
    type(c_array_view), allocatable :: records(:)
    integer(c_int64_t), allocatable :: shapes(:, :)
  end type

  interface
    !> -1 unless `data` is an array of `lockstep_array`.
    integer(c_int) function lockstep_fortran_list_length(data) bind(c)
      import
      type(*), dimension(..), target :: data
    end function
    type(lockstep_array) function lockstep_fortran_list_item(data, index) bind(c)
      import
      type(*), dimension(..), target :: data
      integer(c_int), value :: index
    end function
  end interface

contains

  !> An absent argument gives an empty list. An array that it complains of gets a record that the
  !> library refuses, so that the call fails on the other ranks too.
  subroutine take_arrays(list, data, argument, complaint)
    type(array_list), intent(out), target :: list
    type(*), dimension(..), target, optional :: data
    character(*), intent(in) :: argument
    character(*), intent(inout) :: complaint
    type(lockstep_array) :: array
    integer :: listed, i
    listed = 0
    if (present(data)) listed = lockstep_fortran_list_length(data)
    allocate (list%records(abs(listed)), list%shapes(max_dimensions, abs(listed)))
    do i = 1, abs(listed)
      if (listed < 0) array = array_of(data)
      if (listed > 0) array = lockstep_fortran_list_item(data, int(i - 1, c_int))
      call require_usable(array, argument, complaint)
      list%shapes(:, i) = row_major(array)
      list%records(i) = c_array_view(array%address, array%type, &
          merge(array%rank, -1_c_int, complaint == ""), c_loc(list%shapes(1, i)))
    end do
  end subroutine
end module
