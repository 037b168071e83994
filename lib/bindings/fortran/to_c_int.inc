!> An integer that does not fit becomes the nearest that does, for the library to refuse.
pure integer(c_int) function to_c_int(number)
  class(*), intent(in) :: number
  integer(c_int64_t), parameter :: most = huge(to_c_int)
  to_c_int = -1
  select type (number)
  type is (integer(c_int32_t))
    to_c_int = number
  type is (integer(c_int64_t))
    to_c_int = int(min(max(number, -most), most), c_int)
  end select
end function
