!> The C API's team.
module lockstep_team_calls_m
  use, intrinsic :: iso_c_binding
  implicit none

  interface
    integer(c_int) function lockstep_team_destroy(handle) bind(c)
      import
      type(c_ptr), intent(inout) :: handle
    end function
    integer(c_int) function lockstep_team_rank(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_size(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_local_rank(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_local_size(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_nodes(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_device(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_gpu(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_transport(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_barrier(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_wait(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_end_patience(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_team_host(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_team_audit(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_team_gpus(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_team_memory(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_team_counters(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int64_t) function lockstep_team_free_bytes(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_team_fail(handle, text) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: text(*)
    end function
    integer(c_int) function lockstep_team_begin_patience(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), value :: number
    end function
    integer(c_int) function lockstep_team_declare_gpu(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int), value :: number
    end function
    integer(c_int) function lockstep_team_slowest_rank(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int), intent(out) :: number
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
    integer(c_int) function lockstep_team_broadcast(team, data, count, type, root, stream) bind(c)
      import
      type(c_ptr), value :: team, data
      integer(c_int64_t), value :: count
      integer(c_int), value :: type, root
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_team_allreduce(team, data, count, type, op, stream) bind(c)
      import
      type(c_ptr), value :: team, data
      integer(c_int64_t), value :: count
      integer(c_int), value :: type, op
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_team_allgather(team, mine, all, count, type, stream) bind(c)
      import
      type(c_ptr), value :: team, mine, all
      integer(c_int64_t), value :: count
      integer(c_int), value :: type
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_team_reduce_scatter(team, data, counts, type, op, stream) &
        bind(c)
      import
      type(c_ptr), value :: team, data
      integer(c_int64_t), intent(in) :: counts(*)
      integer(c_int), value :: type, op
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_team_allgatherv(team, data, counts, type, stream) bind(c)
      import
      type(c_ptr), value :: team, data
      integer(c_int64_t), intent(in) :: counts(*)
      integer(c_int), value :: type
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_team_alltoall(team, sent, send_counts, received, &
        receive_counts, type, stream) bind(c)
      import
      type(c_ptr), value :: team, sent, received
      integer(c_int64_t), intent(in) :: send_counts(*), receive_counts(*)
      integer(c_int), value :: type
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_team_ordered_sum(team, data, first, terms, sum, count, type, &
        stream) bind(c)
      import
      type(c_ptr), value :: team, data, sum
      integer(c_int64_t), value :: first, terms, count
      integer(c_int), value :: type
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_team_copy(team, to, from, bytes, stream) bind(c)
      import
      type(c_ptr), value :: team, to, from
      integer(c_int64_t), value :: bytes
      integer(c_intptr_t), value :: stream
    end function
  end interface
end module
