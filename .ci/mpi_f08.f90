!> The little of mpi_f08 that the tests and the examples use, for a compiler that MPI has no modules
!> for. It calls the procedures of mpif.h, which any compiler can.
module mpif
  implicit none
  ! The rest of Open MPI's mpif.h needs a real of 128 bits.
  include "mpif-config.h"
  include "mpif-constants.h"
  include "mpif-handles.h"
  include "mpif-sentinels.h"
end module

module mpi_f08
  use mpif, only: world => MPI_COMM_WORLD, self => MPI_COMM_SELF, none => MPI_COMM_NULL, &
                  MPI_IN_PLACE, MPI_STATUS_IGNORE, MPI_REAL8, MPI_SUM, MPI_THREAD_FUNNELED
  implicit none
  private :: world, self, none

  type, bind(c) :: MPI_Comm
    integer :: MPI_VAL
  end type
  type(MPI_Comm), parameter :: MPI_COMM_WORLD = MPI_Comm(world), MPI_COMM_SELF = MPI_Comm(self), &
                               MPI_COMM_NULL = MPI_Comm(none)
  integer, private :: error

contains

  subroutine MPI_Init()
    call PMPI_Init(error)
  end subroutine

  subroutine MPI_Init_thread(required, provided)
    integer :: required, provided
    call PMPI_Init_thread(required, provided, error)
  end subroutine

  subroutine MPI_Finalize()
    call PMPI_Finalize(error)
  end subroutine

  subroutine MPI_Abort(comm, status)
    type(MPI_Comm) :: comm
    integer :: status
    call PMPI_Abort(comm%MPI_VAL, status, error)
  end subroutine

  subroutine MPI_Comm_rank(comm, rank)
    type(MPI_Comm) :: comm
    integer :: rank
    call PMPI_Comm_rank(comm%MPI_VAL, rank, error)
  end subroutine

  subroutine MPI_Comm_size(comm, ranks)
    type(MPI_Comm) :: comm
    integer :: ranks
    call PMPI_Comm_size(comm%MPI_VAL, ranks, error)
  end subroutine

  subroutine MPI_Comm_split(comm, colour, key, part)
    type(MPI_Comm) :: comm, part
    integer :: colour, key
    call PMPI_Comm_split(comm%MPI_VAL, colour, key, part%MPI_VAL, error)
  end subroutine

  subroutine MPI_Comm_free(comm)
    type(MPI_Comm) :: comm
    call PMPI_Comm_free(comm%MPI_VAL, error)
  end subroutine

  subroutine MPI_Allreduce(sent, received, count, type, op, comm)
    integer :: sent, count, type, op
    double precision :: received
    type(MPI_Comm) :: comm
    call PMPI_Allreduce(sent, received, count, type, op, comm%MPI_VAL, error)
  end subroutine

  subroutine MPI_Sendrecv(sent, sends, sent_type, to, sent_tag, received, receives, received_type, &
                          from, received_tag, comm, status)
    double precision :: sent(*), received(*)
    integer :: sends, sent_type, to, sent_tag, receives, received_type, from, received_tag, status(*)
    type(MPI_Comm) :: comm
    call PMPI_Sendrecv(sent, sends, sent_type, to, sent_tag, received, receives, received_type, &
                       from, received_tag, comm%MPI_VAL, status, error)
  end subroutine
end module
