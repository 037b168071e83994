! The team's collectives on arrays that are cut into a part for each rank. The parts lie back to
! back and fill the array, and `counts(r + 1)` is the number of elements in rank r's.

!> The counts to give a collective call. After a complaint they are ones that the library refuses.
subroutine take_counts(team, counts, given, array, name, complaint)
  class(lockstep_team), intent(in) :: team
  integer(c_int64_t), allocatable, intent(out) :: counts(:)
  class(*), intent(in) :: given(:)
  type(lockstep_array), intent(in) :: array
  character(*), intent(in) :: name
  character(*), intent(inout) :: complaint
  integer :: i
  allocate (counts(max(c_team_size(team%handle), 0)), source=0_c_int64_t)
  call require_usable(array, name, complaint)
  call require(size(given) == size(counts), name // " needs a count for each rank", complaint)
  do i = 1, min(size(given), size(counts))
    call take(counts(i), given(i), "a count", complaint)
  end do
  call require(sum(counts) == elements(array), "the counts must add up to the size of " // name, &
      complaint)
  if (complaint /= "") counts = -1
end subroutine

!> Reduces each part into its own rank's copy: a sum, unless `op` says otherwise.
!> Collective; waits for the ranks, unless NCCL queues it;
!> fails on all: invalid_argument, unsupported.
subroutine team_reduce_scatter(team, data, counts, op, stream, stat)
  class(lockstep_team), intent(in) :: team
  type(*), dimension(..), target :: data
  class(*), intent(in) :: counts(:)
  integer, intent(in), optional :: op
  integer(c_intptr_t), intent(in), optional :: stream
  integer, intent(out), optional :: stat
  type(lockstep_array) :: array
  integer(c_int64_t), allocatable :: parts(:)
  character(complaint_length) :: complaint
  complaint = ""
  array = array_of(data)
  call take_counts(team, parts, counts, array, "reduce_scatter's `data`", complaint)
  call check_explained(c_team_reduce_scatter(team%handle, array%address, parts, array%type, &
      or_else(op, lockstep_op_sum), or_default(stream)), complaint, stat)
end subroutine

!> Every rank gets each part from its own rank.
!> Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument.
subroutine team_allgatherv(team, data, counts, stream, stat)
  class(lockstep_team), intent(in) :: team
  type(*), dimension(..), target :: data
  class(*), intent(in) :: counts(:)
  integer(c_intptr_t), intent(in), optional :: stream
  integer, intent(out), optional :: stat
  type(lockstep_array) :: array
  integer(c_int64_t), allocatable :: parts(:)
  character(complaint_length) :: complaint
  complaint = ""
  array = array_of(data)
  call take_counts(team, parts, counts, array, "allgatherv's `data`", complaint)
  call check_explained(c_team_allgatherv(team%handle, array%address, parts, array%type, &
      or_default(stream)), complaint, stat)
end subroutine

!> Sends each rank its part of `sent`, and takes its part of `received` from it.
!> Collective; waits for the ranks; fails on all: invalid_argument, mismatch.
subroutine team_alltoall(team, sent, send_counts, received, receive_counts, stream, stat)
  class(lockstep_team), intent(in) :: team
  type(*), dimension(..), target :: sent, received
  class(*), intent(in) :: send_counts(:), receive_counts(:)
  integer(c_intptr_t), intent(in), optional :: stream
  integer, intent(out), optional :: stat
  type(lockstep_array) :: from, to
  integer(c_int64_t), allocatable :: sends(:), receives(:)
  character(complaint_length) :: complaint
  complaint = ""
  from = array_of(sent)
  to = array_of(received)
  call require(from%type == to%type, "alltoall's `sent` and `received` differ in type", complaint)
  call take_counts(team, sends, send_counts, from, "alltoall's `sent`", complaint)
  call take_counts(team, receives, receive_counts, to, "alltoall's `received`", complaint)
  call check_explained(c_team_alltoall(team%handle, from%address, sends, to%address, &
      receives, from%type, or_default(stream)), complaint, stat)
end subroutine
