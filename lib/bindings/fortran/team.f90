!> The ranks that train together, and collectives on the caller's arrays.
module lockstep_team_m
  use, intrinsic :: iso_c_binding
  use mpi_f08, only: MPI_Comm
  use lockstep_constants_m
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_diagnostics_m
  implicit none
  private
  public :: lockstep_team, refused_by_any

  !> The ranks that train together, each bound to its device. Collectives work in place. On a GPU
  !> they are ordered on `stream`, a CUDA stream's handle. Where a call takes `counts`, the parts
  !> lie back to back and fill the array, and `counts(r + 1)` is the number of elements of rank r.
  type :: lockstep_team
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure :: destroy => team_destroy
    procedure :: fail => team_fail
    procedure :: rank => team_rank
    procedure :: size => team_size
    procedure :: local_rank => team_local_rank
    procedure :: local_size => team_local_size
    procedure :: nodes => team_nodes
    procedure :: device => team_device
    procedure :: gpu => team_gpu
    procedure :: threads => team_threads
    procedure :: transport => team_transport
    procedure :: host => team_host
    procedure :: broadcast => team_broadcast
    procedure :: allreduce => team_allreduce
    procedure :: allgather => team_allgather
    procedure :: reduce_scatter => team_reduce_scatter
    procedure :: allgatherv => team_allgatherv
    procedure :: alltoall => team_alltoall
    procedure :: ordered_sum => team_ordered_sum
    procedure :: mean => team_mean
    procedure :: barrier => team_barrier
    procedure :: wait => team_wait
    procedure :: copy => team_copy
    procedure :: begin_patience => team_begin_patience
    procedure :: end_patience => team_end_patience
    procedure :: declare_gpu => team_declare_gpu
    procedure :: audit => team_audit
    procedure :: gpus => team_gpus
    procedure :: memory => team_memory
    procedure :: counters => team_counters
    procedure :: free_bytes => team_free_bytes
    procedure :: slowest_rank => team_slowest_rank
    procedure, private :: team_create, team_create_wide, team_create_f08
    generic :: create => team_create, team_create_wide, team_create_f08
  end type

contains

  !> Duplicates `comm`, and leaves the bound GPU current on the calling thread.
  !> Collective; waits for the ranks;
  !> fails on all: invalid_argument, device, transport, unsupported; fails here: invalid_argument.
  subroutine team_create(team, comm, parent, device, gpu, transport, abort_when_stuck, timeout, &
      trace, stat)
    class(lockstep_team), intent(out) :: team
    integer(c_int), intent(in) :: comm
    integer(c_int), intent(in), optional :: parent
    integer, intent(in), optional :: device, gpu, transport
    logical, intent(in), optional :: abort_when_stuck
    class(*), intent(in), optional :: timeout
    character(*), intent(in), optional :: trace
    integer, intent(out), optional :: stat
    character(complaint_length) :: complaint
    real(c_double) :: seconds
    ! An argument that is not allocated is absent.
    integer(c_int), allocatable :: kind, number, route
    logical(c_bool), allocatable :: aborts
    character(kind=c_char), allocatable :: path(:)
    complaint = ""
    seconds = 0
    call take(seconds, timeout, "timeout", complaint)
    if (refused(complaint, stat)) return
    if (present(device)) kind = to_c_int(device)
    if (present(gpu)) number = to_c_int(gpu)
    if (present(transport)) route = to_c_int(transport)
    if (present(abort_when_stuck)) aborts = abort_when_stuck
    if (present(trace)) path = transfer(to_c(trace), [c_null_char])
    call check(lockstep_fortran_team_create(comm, parent, kind, number, route, aborts, seconds, &
        path, team%handle), stat)
  end subroutine

  !> The same, for the handles that mpif.h gives a program whose default integer has 64 bits.
  !> Collective; waits for the ranks;
  !> fails on all: invalid_argument, device, transport, unsupported; fails here: invalid_argument.
  subroutine team_create_wide(team, comm, parent, device, gpu, transport, abort_when_stuck, &
      timeout, trace, stat)
    class(lockstep_team), intent(out) :: team
    integer(c_int64_t), intent(in) :: comm
    integer(c_int64_t), intent(in), optional :: parent
    integer, intent(in), optional :: device, gpu, transport
    logical, intent(in), optional :: abort_when_stuck
    class(*), intent(in), optional :: timeout
    character(*), intent(in), optional :: trace
    integer, intent(out), optional :: stat
    integer(c_int), allocatable :: outer
    if (present(parent)) outer = to_c_int(parent)
    call team_create(team, to_c_int(comm), outer, device, gpu, transport, abort_when_stuck, &
        timeout, trace, stat)
  end subroutine

  !> The same, for a communicator of `mpi_f08`.
  !> Collective; waits for the ranks;
  !> fails on all: invalid_argument, device, transport, unsupported; fails here: invalid_argument.
  subroutine team_create_f08(team, comm, parent, device, gpu, transport, abort_when_stuck, &
      timeout, trace, stat)
    class(lockstep_team), intent(out) :: team
    type(MPI_Comm), intent(in) :: comm
    type(MPI_Comm), intent(in), optional :: parent
    integer, intent(in), optional :: device, gpu, transport
    logical, intent(in), optional :: abort_when_stuck
    class(*), intent(in), optional :: timeout
    character(*), intent(in), optional :: trace
    integer, intent(out), optional :: stat
    integer(c_int), allocatable :: outer
    if (present(parent)) outer = to_c_int(parent%MPI_VAL)
    call team_create(team, to_c_int(comm%MPI_VAL), outer, device, gpu, transport, &
        abort_when_stuck, timeout, trace, stat)
  end subroutine

  !> Ends the team. After the team has failed, it waits for no other rank.
  !> Collective; waits for the ranks, and the disk if there is a trace; fails on all: mismatch.
  subroutine team_destroy(team, stat)
    class(lockstep_team), intent(inout) :: team
    integer, intent(out), optional :: stat
    call check(c_team_destroy(team%handle), stat)
  end subroutine

  !> Gives up on this rank alone: the others get `reason` from their current or next collective.
  !> Local; no wait; no errors.
  subroutine team_fail(team, reason, stat)
    class(lockstep_team), intent(in) :: team
    character(*), intent(in) :: reason
    integer, intent(out), optional :: stat
    call check(c_team_fail(team%handle, to_c(reason)), stat)
  end subroutine

  !> This rank's number, from 0. Local; no wait; no errors.
  integer function team_rank(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_rank = c_team_rank(team%handle)
    call check_last(stat)
  end function

  !> The number of ranks. Local; no wait; no errors.
  integer function team_size(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_size = c_team_size(team%handle)
    call check_last(stat)
  end function

  !> This rank's place among the team's ranks on its node. Local; no wait; no errors.
  integer function team_local_rank(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_local_rank = c_team_local_rank(team%handle)
    call check_last(stat)
  end function

  !> The number of the team's ranks on this node. Local; no wait; no errors.
  integer function team_local_size(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_local_size = c_team_local_size(team%handle)
    call check_last(stat)
  end function

  !> The number of nodes that the team spans. Local; no wait; no errors.
  integer function team_nodes(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_nodes = c_team_nodes(team%handle)
    call check_last(stat)
  end function

  !> Whether this rank trains on the CPU or on a GPU. Local; no wait; no errors.
  integer function team_device(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_device = c_team_device(team%handle)
    call check_last(stat)
  end function

  !> How many threads this rank's passes over its replicas use. Local; no wait; no errors.
  integer function team_threads(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_threads = c_team_threads(team%handle)
    call check_last(stat)
  end function

  !> The bound CUDA device, or -1 on the CPU. Local; no wait; no errors.
  integer function team_gpu(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_gpu = c_team_gpu(team%handle)
    call check_last(stat)
  end function

  !> What moves the memory of the team's device. Local; no wait; no errors.
  integer function team_transport(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_transport = c_team_transport(team%handle)
    call check_last(stat)
  end function

  !> The name of this rank's node. Local; no wait; no errors.
  function team_host(team, stat) result(text)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_team_host(team%handle))
    call check_last(stat)
  end function

  !> Copies the root's array to every rank.
  !> Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument.
  subroutine team_broadcast(team, data, root, stream, stat)
    class(lockstep_team), intent(in) :: team
    type(*), dimension(..), target :: data
    integer, intent(in), optional :: root
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(lockstep_array) :: array
    character(complaint_length) :: complaint
    complaint = ""
    array = array_of(data)
    call require_usable(array, "the array to broadcast", complaint)
    call check_explained(c_team_broadcast(team%handle, array%address, &
        count_unless(complaint, array), array%type, or_else(root, 0), or_default(stream)), &
        complaint, stat)
  end subroutine

  !> Reduces `data` over the ranks, in place. It is a sum, unless `op` says otherwise.
  !> Collective; waits for the ranks, unless NCCL queues it;
  !> fails on all: invalid_argument, unsupported.
  subroutine team_allreduce(team, data, op, stream, stat)
    class(lockstep_team), intent(in) :: team
    type(*), dimension(..), target :: data
    integer, intent(in), optional :: op
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(lockstep_array) :: array
    character(complaint_length) :: complaint
    complaint = ""
    array = array_of(data)
    call require_usable(array, "the array to reduce", complaint)
    call check_explained(c_team_allreduce(team%handle, array%address, &
        count_unless(complaint, array), array%type, or_else(op, lockstep_op_sum), &
        or_default(stream)), complaint, stat)
  end subroutine

  !> Gives every rank the `mine` of each rank, back to back in `all`.
  !> Collective;
  !> waits for the ranks, unless NCCL queues it, and the stream if only one array is on a GPU;
  !> fails on all: invalid_argument.
  subroutine team_allgather(team, mine, all, stream, stat)
    class(lockstep_team), intent(in) :: team
    type(*), dimension(..), target :: mine, all
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(lockstep_array) :: part, whole
    integer :: ranks
    character(complaint_length) :: complaint
    complaint = ""
    part = array_of(mine)
    whole = array_of(all)
    ranks = team%size(stat)
    if (ranks < 0) return
    call require_usable(part, "allgather's `mine`", complaint)
    call require_usable(whole, "allgather's `all`", complaint)
    call require(whole%type == part%type .and. elements(whole) == ranks * elements(part), &
        "allgather's `all` must hold one `mine` for each rank, of the same type", complaint)
    call check_explained(c_team_allgather(team%handle, part%address, whole%address, &
        count_unless(complaint, part), part%type, or_default(stream)), complaint, stat)
  end subroutine

  include "team_parts.inc"

  !> A sum whose bits do not depend on which rank holds which term. `data` holds this rank's terms,
  !> each as large as `sum`, numbered from `first`.
  !> Collective; waits for the ranks, and the stream unless NCCL queues it;
  !> fails on all: invalid_argument, mismatch.
  subroutine team_ordered_sum(team, data, first, sum, stream, stat)
    class(lockstep_team), intent(in) :: team
    type(*), dimension(..), target :: data, sum
    class(*), intent(in) :: first
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(lockstep_array) :: terms, total
    integer(c_int64_t) :: count, first_term
    character(complaint_length) :: complaint
    complaint = ""
    terms = array_of(data)
    total = array_of(sum)
    count = elements(terms) / max(elements(total), 1_c_int64_t)
    first_term = 1
    call take(first_term, first, "first", complaint)
    call require_usable(terms, "ordered_sum's `data`", complaint)
    call require_usable(total, "ordered_sum's `sum`", complaint)
    call require(first_term >= 1, "ordered_sum's terms are numbered from 1", complaint)
    call require(terms%type == total%type .and. count * elements(total) == elements(terms), &
        "ordered_sum's `data` must hold whole terms of the size and type of `sum`", complaint)
    call check_explained(c_team_ordered_sum(team%handle, terms%address, first_term - 1, &
        count, total%address, count_unless(complaint, total), total%type, or_default(stream)), &
        complaint, stat)
  end subroutine

  !> The mean of the ranks' values, with weights such as their numbers of samples. It is NaN if
  !> every weight is 0. Not a function, which a compiler may leave unevaluated.
  !> Collective; waits for the ranks; fails on all: invalid_argument.
  subroutine team_mean(team, value, mean, weight, stat)
    class(lockstep_team), intent(in) :: team
    class(*), intent(in) :: value
    real(c_double), intent(out) :: mean
    class(*), intent(in), optional :: weight
    integer, intent(out), optional :: stat
    real(c_double) :: number, share
    character(complaint_length) :: complaint
    complaint = ""
    number = 0
    share = 1
    call take(number, value, "value", complaint)
    call take(share, weight, "weight", complaint)
    if (complaint /= "") share = -1
    call check_explained(c_team_mean(team%handle, number, share, mean), complaint, stat)
  end subroutine

  !> Returns once every rank has called it.
  !> Collective; waits for the ranks; fails on all: mismatch.
  subroutine team_barrier(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    call check(c_team_barrier(team%handle), stat)
  end subroutine

  !> Waits until this rank's collectives are done and checked. Call it before CUDA-aware MPI.
  !> Local; waits for the ranks to complete this rank's collectives;
  !> fails here: mismatch, timeout, peer_failed.
  subroutine team_wait(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    call check(c_team_wait(team%handle), stat)
  end subroutine

  !> Copies the bytes between any two kinds of memory, and waits for the copy.
  !> Local; waits for the stream; fails here: invalid_argument.
  subroutine team_copy(team, to, from, stream, stat)
    class(lockstep_team), intent(in) :: team
    type(*), dimension(..), target :: to, from
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(lockstep_array) :: destination, source
    character(complaint_length) :: complaint
    complaint = ""
    destination = array_of(to)
    source = array_of(from)
    call require_usable(destination, "copy's `to`", complaint)
    call require_usable(source, "copy's `from`", complaint)
    call require(bytes(destination) == bytes(source), "copy's `to` and `from` differ in size", &
        complaint)
    if (refused(complaint, stat)) return
    call check(c_team_copy(team%handle, destination%address, source%address, bytes(source), &
        or_default(stream)), stat)
  end subroutine

  !> Extends the deadline until the matching `end_patience`.
  !> Collective, between steps; waits for the ranks; fails on all: invalid_argument;
  !> fails here: invalid_argument.
  subroutine team_begin_patience(team, seconds, stat)
    class(lockstep_team), intent(in) :: team
    class(*), intent(in) :: seconds
    integer, intent(out), optional :: stat
    real(c_double) :: value
    if (not_real(value, seconds, "seconds", stat)) return
    call check(c_team_begin_patience(team%handle, value), stat)
  end subroutine

  !> Meets the other ranks under the longer deadline, and restores the usual one.
  !> Collective, between steps; waits for the ranks and the stream; fails on all: mismatch;
  !> fails here: invalid_state.
  subroutine team_end_patience(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    call check(c_team_end_patience(team%handle), stat)
  end subroutine

  !> Allows this process a context on another GPU, for snapshots and for the audit.
  !> Local; no wait; fails here: invalid_argument.
  subroutine team_declare_gpu(team, gpu, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(in) :: gpu
    integer, intent(out), optional :: stat
    call check(c_team_declare_gpu(team%handle, gpu), stat)
  end subroutine

  !> Names this process's contexts on GPUs that are neither bound nor declared, if any.
  !> Local; no wait; fails here: device.
  function team_audit(team, stat) result(text)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_team_audit(team%handle))
    call check_last(stat)
  end function

  !> The GPUs that this process sees. Local; no wait; fails here: device.
  function team_gpus(team, stat) result(list)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    type(lockstep_gpu_info), allocatable :: list(:)
    list = gpu_list(c_team_gpus(team%handle))
    call check_last(stat)
  end function

  !> The memory that the library holds on this rank, by its purpose. Local; no wait; no errors.
  function team_memory(team, stat) result(list)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    type(lockstep_memory_use), allocatable :: list(:)
    list = memory_list(c_team_memory(team%handle))
    call check_last(stat)
  end function

  !> This rank's totals since the team was made. Local; no wait; no errors.
  type(lockstep_counters) function team_counters(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    type(lockstep_counters), pointer :: counters
    call c_f_pointer(c_team_counters(team%handle), counters)
    if (.not. failed(stat)) team_counters = counters
  end function

  !> Free memory on the bound device. Local; no wait; fails here: device.
  integer(c_int64_t) function team_free_bytes(team, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out), optional :: stat
    team_free_bytes = c_team_free_bytes(team%handle)
    call check_last(stat)
  end function

  !> The rank that has spent the longest on its grains.
  !> Collective, between steps; waits for the ranks; fails on all: mismatch.
  subroutine team_slowest_rank(team, rank, stat)
    class(lockstep_team), intent(in) :: team
    integer, intent(out) :: rank
    integer, intent(out), optional :: stat
    integer(c_int) :: answer
    call check(c_team_slowest_rank(team%handle, answer), stat)
    rank = answer
  end subroutine

  !> Collective. Whether any rank has a `complaint` about an argument, which all then report.
  logical function refused_by_any(team, complaint, stat)
    type(lockstep_team), intent(in) :: team
    character(*), intent(in) :: complaint
    integer, intent(out), optional :: stat
    character(complaint_length), target :: message
    integer :: culprit, status
    refused_by_any = .true.
    culprit = c_team_rank(team%handle)
    if (failed(stat)) return
    message = "on rank " // trim(decimal(culprit)) // ", " // complaint
    if (complaint == "") culprit = huge(culprit)
    call team%allreduce(culprit, lockstep_op_min, stat=status)
    if (failed(stat)) return
    if (culprit /= huge(culprit)) then
      call team%broadcast(lockstep_array(c_loc(message), lockstep_u8, [len(message)]), culprit, &
          stat=status)
      if (failed(stat)) return
    else
      message = ""
    end if
    refused_by_any = refused(message, stat)
  end function
end module
