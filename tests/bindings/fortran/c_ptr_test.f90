! Usage: fortran-c-ptr-test FOLDER. Arrays on the team's device, known only by their addresses.
program c_ptr_test
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: int64, real32, real64
  use mpi_f08
  use lockstep
  implicit none

  integer, parameter :: slot_bytes = 256, slots = 16, samples = 5
  type(lockstep_team) :: team
  !> Stands in for the program's own allocator, so that the test need not link CUDA.
  type(lockstep_replica) :: pool
  character(1000) :: folder
  integer :: rank, ranks, stat, slots_taken = 0

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  call get_command_argument(1, folder)
  call team%create(MPI_COMM_WORLD)
  call pool%create(team, [lockstep_rank_state("pool", lockstep_u8, [slot_bytes, slots])])

  call collectives()
  call training_and_restoring()

  if (rank == 0) print "(a, 1x, a)", lockstep_device_name(team%device()), &
    lockstep_transport_name(team%transport())
  call pool%destroy()
  call team%destroy()
  call MPI_Finalize()

contains

  include "expect.inc"

  type(lockstep_array) function on_device(type, shape)
    integer, intent(in) :: type, shape(:)
    type(lockstep_array) :: whole
    integer(c_intptr_t) :: address
    call expect(slots_taken < slots, "room in the pool")
    whole = pool%values(1)
    address = transfer(whole%address, address) + slot_bytes * slots_taken
    on_device = lockstep_array(transfer(address, c_null_ptr), type, shape)
    slots_taken = slots_taken + 1
  end function

  !> The elements of an f32 array.
  function fetched(array) result(numbers)
    type(lockstep_array), intent(in) :: array
    real(real32), allocatable :: numbers(:)
    allocate (numbers(product(array%shape(:array%rank))))
    call team%copy(numbers, array)
  end function

  logical function holds(array, expected)
    type(lockstep_array), intent(in) :: array
    real(real32), intent(in) :: expected(:)
    holds = all(abs(fetched(array) - expected) < 1e-5)
  end function

  subroutine collectives()
    type(lockstep_array) :: mine, everyone, terms
    integer :: i
    mine = on_device(lockstep_f32, [2])
    everyone = on_device(lockstep_f32, [2, ranks])
    terms = on_device(lockstep_f32, [2, 3])

    call team%copy(mine, real([rank, -rank]))
    call team%allgather(mine, everyone)
    call expect(holds(everyone, real([(i, -i, i=0, ranks - 1)])), "allgather")
    call team%allreduce(mine, lockstep_op_min)
    call expect(holds(mine, real([0, 1 - ranks])), "allreduce")
    call team%copy(mine, real([rank, 7]))
    call team%broadcast(mine, root=ranks - 1)
    call expect(holds(mine, real([ranks - 1, 7])), "broadcast")
    call team%copy(terms, [1.0, 2.0, 10.0, 20.0, 100.0, 200.0])
    call team%ordered_sum(terms, 3 * rank + 1, mine)
    call expect(holds(mine, ranks * [111.0, 222.0]), "ordered_sum")
    call team%allreduce(mine%address, stat=stat)
    call expect_refusal("bare c_ptr")
  end subroutine

  !> Sample s adds s to the loss, s * i to element i of each dense gradient, and (s, -s) to row s.
  subroutine add_sample(model, sample, row, row_values)
    type(lockstep_replica), intent(in) :: model
    integer(int64), intent(in) :: sample
    type(lockstep_array), intent(in) :: row, row_values
    real(real32), allocatable :: gradient(:)
    real(real64) :: loss
    integer :: id, i
    do id = 1, 2
      gradient = fetched(model%gradient(id))
      call team%copy(model%gradient(id), gradient + real(sample) * [(i, i=1, size(gradient))])
    end do
    call team%copy(loss, model%loss_slot())
    call team%copy(model%loss_slot(), loss + real(sample, real64))
    call team%copy(row, sample)
    call team%copy(row_values, real([sample, -sample]))
    call model%add_rows(3, row, row_values)
  end subroutine

  subroutine train_one_step(model, optimizer)
    type(lockstep_replica), intent(in) :: model
    type(lockstep_optimizer), intent(in) :: optimizer
    type(lockstep_sampler) :: sampler
    type(lockstep_grain), allocatable :: grains(:)
    type(lockstep_array) :: row, row_values, reduced
    integer(int64), allocatable :: indices(:)
    integer :: g, i
    row = on_device(lockstep_i64, [1])
    row_values = on_device(lockstep_f32, [2, 1])
    call sampler%create(team, samples=samples, batch=samples, grain=2)
    call sampler%next(grains)
    do g = 1, size(grains)
      call model%begin(grains(g))
      do i = 1, size(grains(g)%samples)
        call add_sample(model, grains(g)%samples(i), row, row_values)
      end do
      call model%ready(2)
      call model%ready(1)
    end do
    call model%finish()
    call model%rows(team, 3, indices, reduced)
    call expect(all(indices == [(i, i=1, samples)]), "the table's rows, from 1")
    call expect(holds(reduced, real([(i, -i, i=1, samples)]) / samples), "their gradients")
    call optimizer%step()
    call expect(abs(model%loss() - 3) < 1e-12, "the mean loss")
    call sampler%destroy()
  end subroutine

  !> The mean sample is 3, so each step of plain SGD at a rate of 1 moves element i by -3 i.
  subroutine expect_steps(model, weight, steps)
    type(lockstep_replica), intent(in) :: model
    type(lockstep_array), intent(in) :: weight
    integer, intent(in) :: steps
    integer :: i
    call expect(holds(weight, 10 - 3.0 * steps * [(i, i=1, 6)]), "the adopted parameter")
    call expect(holds(model%values(2), -3.0 * steps * [1, 2]), "the library's parameter")
    call expect(holds(model%values(3), -steps * real([(i, -i, i=1, samples)]) / samples), "table")
  end subroutine

  subroutine training_and_restoring()
    type(lockstep_replica) :: model
    type(lockstep_optimizer) :: optimizer
    type(lockstep_checkpoints) :: checkpoints
    type(lockstep_array) :: weight, weight_gradient, mine
    logical :: restored
    weight = on_device(lockstep_f32, [3, 2])
    weight_gradient = on_device(lockstep_f32, [3, 2])
    mine = on_device(lockstep_f32, [1])
    call model%create(team, [lockstep_parameter("weight", weight, weight_gradient), &
                             lockstep_parameter("bias", lockstep_f32, [2]), &
                             lockstep_table("table", lockstep_f32, [2, samples], samples)])
    call optimizer%create(model, lockstep_sgd(1))
    call checkpoints%create(team, folder)
    call checkpoints%track(model)
    call checkpoints%track(optimizer)
    call checkpoints%track_rank_array("mine", mine)
    call team%copy(weight, spread(10.0 + rank, 1, 6))
    call team%copy(mine, rank + 0.5)
    call model%replicate()

    call train_one_step(model, optimizer)
    call checkpoints%save(optimizer%steps())
    call team%copy(mine, -1.0)
    call train_one_step(model, optimizer)
    call expect_steps(model, weight, 2)
    call checkpoints%restore(restored)
    call expect(optimizer%steps() == 1 .and. restored, "the saved step")
    call expect_steps(model, weight, 1)
    call expect(holds(mine, [rank + 0.5]), "this rank's own array")
    call checkpoints%destroy()
    call optimizer%destroy()
    call model%destroy()
  end subroutine
end program
