! gfortran keeps the length of a function's allocatable string in a static variable, which threads
! share. The calls that threads may make together must not depend on one.
program threads_test
  use, intrinsic :: iso_c_binding
  use lockstep
  implicit none

  interface
    integer(c_int) function pthread_create(thread, attributes, start, argument) bind(c)
      import
      integer(c_intptr_t), intent(out) :: thread
      type(c_ptr), value :: attributes
      type(c_funptr), value :: start
      integer(c_intptr_t), value :: argument
    end function
    integer(c_int) function pthread_join(thread, result) bind(c)
      import
      integer(c_intptr_t), value :: thread
      integer(c_intptr_t), intent(out) :: result
    end function
  end interface

  !> Their messages differ in length.
  integer(c_intptr_t), parameter :: bad_types(*) = [99, 999, 9999, 99999]
  integer(c_intptr_t) :: threads(size(bad_types)), result
  integer :: i

  do i = 1, size(threads)
    if (pthread_create(threads(i), c_null_ptr, c_funloc(work), bad_types(i)) /= 0) error stop
  end do
  do i = 1, size(threads)
    if (pthread_join(threads(i), result) /= 0) error stop
    if (result /= bad_types(i)) error stop "a thread got a wrong pointer or message"
  end do
  print "(a)", "passed"

contains

  !> Returns its argument if all went well. That is the number of a type that does not exist.
  recursive integer(c_intptr_t) function work(bad_type) bind(c)
    integer(c_intptr_t), value :: bad_type
    real(c_float), target :: x(2)
    real(c_float), pointer :: view(:)
    character(200) :: first_message
    integer :: round, stat
    work = 0
    if (lockstep_dtype_size(int(bad_type), stat) >= 0) return
    do round = 1, 1000000
      call lockstep_f_pointer(lockstep_array(x), view)
      if (.not. associated(view, x)) return
      if (round == 1) first_message = lockstep_last_message()
      if (lockstep_last_message() /= first_message) return
    end do
    work = bad_type
  end function
end program
