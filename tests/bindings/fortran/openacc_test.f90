! Usage: fortran-openacc-test FOLDER. Arrays that OpenACC keeps on the team's device. It has data
! regions and no kernels, so it needs no offloading compiler.
program openacc_test
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: real32, real64
  use mpi_f08
  use openacc
  use lockstep
  implicit none

  interface
    !> gfortran's module lacks it.
    integer(c_intptr_t) function stream_of_queue(queue) bind(c, name="acc_get_cuda_stream")
      import
      integer(c_int), value :: queue
    end function
  end interface

  integer, parameter :: queue = 1
  type(lockstep_team) :: team
  character(1000) :: folder
  integer :: rank, ranks, stat
  logical :: on_gpu

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  call get_command_argument(1, folder)
  call team%create(MPI_COMM_WORLD)
  on_gpu = team%device() == lockstep_device_cuda

  if (bound_to_the_teams_device()) then
    call collectives()
    call training_and_restoring()
    if (rank == 0) print "(a, 1x, a)", lockstep_device_name(team%device()), &
      lockstep_transport_name(team%transport())
  else if (rank == 0) then
    print "(a)", "skipped: OpenACC sees no GPU; install libgomp-plugin-nvptx1"
  end if
  call team%destroy()
  call MPI_Finalize()

contains

  include "expect.inc"

  logical function bound_to_the_teams_device() result(bound)
    bound = .true.
    if (.not. on_gpu) then
      call acc_set_device_type(acc_device_host)
    else if (acc_get_num_devices(acc_device_nvidia) > team%gpu()) then
      call acc_set_device_num(team%gpu(), acc_device_nvidia)
    else
      bound = .false.
    end if
  end function

  !> GCC makes a queue's stream when the queue is first used.
  integer(c_intptr_t) function queues_stream() result(stream)
    stream = stream_of_queue(queue)
    call expect(stream /= 0 .eqv. on_gpu, "a stream for the queue")
  end function

  !> gfortran 12 takes no allocatable array in `use_device`, but takes it as a dummy argument.
  subroutine reduce_assumed_shape(field, stream)
    real(real64), intent(inout) :: field(:, :)
    integer(c_intptr_t), intent(in) :: stream
    !$acc host_data use_device(field)
    call team%allreduce(field, lockstep_op_max, stream)
    !$acc end host_data
  end subroutine

  subroutine collectives()
    real(real32) :: block(2, 3), everyone(2, ranks)
    real(real64), allocatable :: field(:, :)
    integer(c_intptr_t) :: stream
    integer :: i
    allocate (field(4, 2))
    !$acc data create(block, field, everyone)
    block = 1
    block(:, 1) = rank
    field = rank
    !$acc update device(block, field) async(queue)
    !$acc wait(queue)
    stream = queues_stream()

    !$acc host_data use_device(block, everyone)
    call team%allreduce(block(:, 2:3), stream=stream)
    call team%allgather(block(:, 1), everyone, stream)
    call team%allreduce(block(1, :), stream=stream, stat=stat)
    !$acc end host_data
    call expect_refusal("not contiguous")
    call reduce_assumed_shape(field, stream)
    call team%wait()
    if (on_gpu) call expect(all(nint(block(:, 2:)) == 1), "the host's copy is left alone")

    !$acc update self(block, field, everyone) async(queue)
    !$acc wait(queue)
    call expect(all(nint(block(2, :)) == [rank, ranks, ranks]), "a section of a fixed array")
    call expect(all(nint(everyone(2, :)) == [(i, i=0, ranks - 1)]), "an automatic array")
    call expect(all(nint(field) == ranks - 1), "an allocatable array")
    !$acc end data
  end subroutine

  !> Rank r has r + 1 samples, each with the gradient (r + 1) * `slope`.
  subroutine training_and_restoring()
    real(real32), parameter :: slope(3, 2) = reshape([1, 2, 3, 4, 5, 6], [3, 2])
    type(lockstep_replica) :: model
    type(lockstep_optimizer) :: optimizer
    type(lockstep_checkpoints) :: checkpoints
    type(lockstep_tensor) :: tensor
    real(real32), target :: weight(3, 2), gradient(3, 2)
    real(real64), target :: field(5)
    real(real32) :: mean(3, 2)
    integer(c_intptr_t) :: stream
    integer :: step
    logical :: restored
    mean = slope * (2 * ranks + 1) / 3
    weight = 10 + rank
    field = 0.25
    !$acc data copyin(weight, field) create(gradient)
    stream = queues_stream()
    if (on_gpu) then
      call model%create(team, [lockstep_parameter("weight", lockstep_array(weight))], stat=stat)
      call expect_refusal("host")
    end if

    call checkpoints%create(team, folder)
    !$acc host_data use_device(weight, gradient, field)
    tensor = lockstep_parameter("weight", lockstep_array(weight), lockstep_array(gradient))
    call checkpoints%track_array("field", lockstep_array(field), stream)
    !$acc end host_data
    call model%create(team, [tensor], stream=stream, grain=lockstep_mean)
    call optimizer%create(model, lockstep_sgd(0.5, momentum=0.5))
    call checkpoints%track(model)
    call checkpoints%track(optimizer)
    call model%replicate()

    do step = 1, 3
      call model%begin(lockstep_grain(index=rank + 1, weight=rank + 1))
      !$acc update self(gradient) async(queue)
      !$acc wait(queue)
      gradient = gradient + (rank + 1) * slope
      !$acc update device(gradient) async(queue)
      call model%ready(1)
      call optimizer%step()
      if (step == 2) call checkpoints%save(step)
    end do
    field = -1
    !$acc update device(field) async(queue)
    !$acc update self(weight) async(queue)
    !$acc wait(queue)
    call expect(all(abs(weight - (10 - (1 + 1.5 + 1.75) * mean / 2)) < 1e-4), "three steps")

    call checkpoints%restore(restored)
    !$acc update self(weight, field) async(queue)
    !$acc wait(queue)
    call expect(restored .and. all(abs(weight - (10 - (1 + 1.5) * mean / 2)) < 1e-4), "two steps")
    call expect(all(abs(field - 0.25) < 1e-15), "the restored field")
    call checkpoints%destroy()
    call optimizer%destroy()
    call model%destroy()
    !$acc end data
  end subroutine
end program
