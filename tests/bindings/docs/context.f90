!> What a fragment of Fortran in the manual may use without declaring it.
module context
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env
  use mpi_f08
  use lockstep
  implicit none

  type(MPI_Comm) :: comm
  type(lockstep_team) :: team
  type(lockstep_replica) :: model
  type(lockstep_optimizer) :: optimizer
  type(lockstep_sampler) :: sampler
  type(lockstep_checkpoints) :: checkpoints
  type(lockstep_stop) :: stop
  type(lockstep_grain) :: grain
  integer(c_intptr_t) :: stream
  integer :: id
end module
