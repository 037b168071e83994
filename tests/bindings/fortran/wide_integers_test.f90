! Usage: fortran-wide-integers-test FOLDER. It is compiled with a default integer of 64 bits, as many
! solvers are, and passes one wherever the module takes an integer.
program wide_integers_test
  use, intrinsic :: iso_fortran_env, only: real32
  use mpi_f08
  use lockstep
  implicit none

  type(lockstep_team) :: team, other
  type(lockstep_replica) :: model
  type(lockstep_optimizer) :: optimizer
  type(lockstep_checkpoints) :: checkpoints
  type(lockstep_checkpoint_file) :: file
  real(real32), target :: weight(3, 2) = 0
  real(real32), pointer :: gradient(:, :)
  integer, target :: cells(2), saved(6)
  character(4096) :: folder
  integer :: rank, stat, slowest
  logical :: restored

  call MPI_Init()
  call get_command_argument(1, folder)
  call team%create(MPI_COMM_WORLD, device=lockstep_device_cpu, stat=stat)
  rank = team%rank()
  call expect(all([kind(rank), stat, team%size()] == [8, lockstep_ok, 3]), "the team")
  call other%create(int(MPI_COMM_SELF%MPI_VAL), device=lockstep_device_cpu)
  call expect(other%size() == 1, "a communicator's handle of 64 bits")
  call other%destroy()

  cells = [rank, 2**40]
  call team%allreduce(cells, lockstep_op_sum)
  call expect(all(cells == [3, 3 * 2**40]), "a sum")
  call team%broadcast(cells, root=2**32, stat=stat)
  call expect_refusal("root is 2147483647")
  call team%slowest_rank(slowest)
  call expect(slowest >= 0 .and. slowest < 3, "a rank as a result")

  call model%create(team, [lockstep_parameter("bias", lockstep_f64, [4]), &
                           lockstep_parameter("weight", lockstep_array(weight))], result=lockstep_sum)
  call optimizer%create(model, [lockstep_sgd(1.0, tensors=[2]), lockstep_adam(1.0)])
  call lockstep_f_pointer(model%gradient(model%find("weight")), gradient)
  call model%begin(lockstep_grain(index=rank + 1))
  gradient = gradient + real(rank + 1)
  call model%ready(2)
  call model%ready(3, stat=stat)
  call expect_refusal("there is no tensor 3")
  call optimizer%step()
  call expect(all(abs(weight + 6) < 1e-6), "a step")
  call expect(model%nonfinite_tensor() == 0, "an id as a result")

  cells = [1, 2] + 2 * rank
  call checkpoints%create(team, folder, keep=2)
  call checkpoints%track_distributed("cells", lockstep_array(cells), global=[6], first=[cells(1)])
  call checkpoints%save(7)
  cells = 0
  call checkpoints%restore(restored)
  call expect(restored .and. cells(2) == 2 + 2 * rank, "a restore")
  call file%create(folder)
  call file%read("/arrays/cells", saved)
  call expect(all([saved, file%ranks()] == [1, 2, 3, 4, 5, 6, 3]), "the file")

  call file%destroy()
  call checkpoints%destroy()
  call optimizer%destroy()
  call model%destroy()
  call team%destroy()
  if (rank == 0) print "(a)", "passed"
  call MPI_Finalize()

contains

  include "expect.inc"
end program
