! A user's Fortran program: sums over its ranks, and saves the sum in the folder that it is given.
program consumer
  use mpi_f08
  use lockstep
  implicit none
  type(lockstep_team) :: team
  type(lockstep_checkpoints) :: checkpoints
  integer, target :: total
  character(4096) :: folder

  call get_command_argument(1, folder)
  call MPI_Init()
  call team%create(MPI_COMM_WORLD)
  total = team%rank() + 1
  call team%allreduce(total)

  call checkpoints%create(team, folder)
  call checkpoints%track_array("sum", lockstep_array(total))
  call checkpoints%save(total)
  call checkpoints%destroy()
  call team%destroy()
  call MPI_Finalize()
end program
