! The body of lockstep_f_pointer, for each `type` of `view`.
type(lockstep_array), intent(in) :: array
integer, intent(out), optional :: stat
type(c_ptr) :: address

address = array%address
if (misfit(array, type, rank(view), stat)) address = c_null_ptr
select rank (view)
rank (0)
  call c_f_pointer(address, view)
rank (1)
  call c_f_pointer(address, view, [elements(array)])
rank (2)
  call c_f_pointer(address, view, array%shape(:2))
rank (3)
  call c_f_pointer(address, view, array%shape(:3))
rank (4)
  call c_f_pointer(address, view, array%shape(:4))
rank (5)
  call c_f_pointer(address, view, array%shape(:5))
rank (6)
  call c_f_pointer(address, view, array%shape(:6))
rank (7)
  call c_f_pointer(address, view, array%shape(:7))
end select
