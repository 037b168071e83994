! Usage: fortran-network-test FILE LOSS, for a network that maps 5 features to 2. Where OpenACC sees
! the team's GPU, the arrays are there.
program network_test
  use, intrinsic :: iso_c_binding
  use, intrinsic :: ieee_exceptions
  use mpi_f08
  use lockstep
  implicit none

  type(lockstep_team) :: team
  type(lockstep_network) :: net
  character(4096) :: path, loss
  real, target :: x(5, 6), y(2, 6), dy(2, 6), dx(5, 6)
  integer :: rank, stat, i

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call get_command_argument(1, path)
  call get_command_argument(2, loss)
  call team%create(MPI_COMM_WORLD)
  ! Solvers are often built to stop at these, and libtorch raises them in passing.
  call ieee_set_halting_mode(ieee_usual, .true.)
  call net%create(team, path, loss=loss, result=lockstep_sum)
  x = reshape([(sin(real(i + rank)), i=1, size(x))], shape(x))

  call adjoint_matches_differences()
  call training_lowers_the_error()
  call refusals()
  call samples()
  call ieee_set_halting_mode(ieee_usual, .false.)
  call net%destroy()
  call team%destroy()
  if (rank == 0) print "(a)", "passed"
  call MPI_Finalize()

contains

  include "expect.inc"

  ! gfortran 12's use_device does nothing to an array that is reached by host association.
  subroutine passes_on_device(x, y, dy, dx)
    real, target :: x(:, :), y(:, :), dy(:, :), dx(:, :)
    !$acc host_data use_device(x, y, dy, dx)
    call net%forward(x, y)
    call net%backward([lockstep_array(x)], output_gradient=dy, input_gradient=dx)
    !$acc end host_data
  end subroutine

  subroutine adjoint_matches_differences()
    real, parameter :: step = 1e-2
    real :: moved(5, 6), above(2, 6), below(2, 6)
    dy = 0
    dy(2, 3) = 1
    call net%begin()
    !$acc data copyin(x, dy) copyout(y, dx)
    call passes_on_device(x, y, dy, dx)
    call net%finish()
    call expect(net%gradient_norm() > 1, "the parameters have a gradient")
    !$acc end data
    call net%clear()
    moved = x
    moved(4, 3) = x(4, 3) + step
    call net%forward(moved, above)
    moved(4, 3) = x(4, 3) - step
    call net%forward(moved, below)
    call expect(maxval(abs((above + below) / 2 - y)) < 1e-4, "host and device arrays agree")
    call expect(abs(dx(4, 3) - (above(2, 3) - below(2, 3)) / (2 * step)) < 1e-4, "the adjoint")
    call expect(count(abs(dx) > 0) == 5, "only that sample has a gradient")
  end subroutine

  subroutine training_lowers_the_error()
    type(lockstep_optimizer) :: optimizer
    real(c_double) :: before, after
    call optimizer%create(net, lockstep_adam(1e-2))
    call team%mean(sum((y - x(1:2, :))**2), before)
    do i = 1, 60
      dy = x(1:2, :)
      call net%begin()
      call net%backward(x, dy)
      call optimizer%step()
    end do
    call net%forward(x, y)
    call team%mean(sum((y - x(1:2, :))**2), after)
    call expect(after < before / 10, "training")
    call optimizer%destroy()
  end subroutine

  subroutine refusals()
    type(lockstep_network) :: other
    call other%create(team, "no such.pt2", stat=stat)
    call expect(stat == lockstep_error_io, "a missing file")
    call net%forward(x(:, 1:6:2), y(:, 1:3), stat)
    call expect_refusal(trim(path) // '": an input is not contiguous')
    call net%forward(x, dx, stat)
    call expect_refusal("output 1 is f32[6,5], and must be f32[6,2]")
    call net%begin()
    call net%backward(x, stat=stat)
    call expect_refusal("either a target or an output_gradient")
    call net%backward(x, y)
    call net%finish()
    call net%clear()
  end subroutine

  subroutine samples()
    type(lockstep_reservoir) :: reservoir
    type(lockstep_statistics) :: statistics
    type(lockstep_grain), allocatable :: grains(:)
    integer, target :: cell(6)
    integer, pointer :: dealt(:)
    real(c_double) :: mean
    integer :: ranks
    ranks = team%size()
    cell = [(rank + 1 + ranks * (6 - i), i=1, 6)]
    call reservoir%create(team, [lockstep_sample_field("x", lockstep_f32, [5]), &
                                 lockstep_sample_field("cell", lockstep_i32)], 99, 5, grain=2)
    call reservoir%add([lockstep_array(x), lockstep_array(cell)], keys=cell(:merge(5, 6, rank == 0)), &
                       stat=stat)
    call expect(stat == lockstep_error_invalid_argument, "too few keys on one rank")
    call reservoir%add([lockstep_array(x), lockstep_array(cell)], keys=cell)
    call reservoir%next(grains)
    call expect(all([reservoir%size(), reservoir%seen()] == 6 * ranks), "the reservoir's size")
    call expect(reservoir%batches() == 1 .and. size(grains) > 0, "a batch")
    call lockstep_f_pointer(reservoir%samples(2, grains(1)), dealt)
    call expect(all(dealt == grains(1)%samples), "the first samples fill the slots by their keys")
    call reservoir%destroy()

    call statistics%create(team, 2)
    y(1, :) = real(cell)
    y(2, :) = 7
    call statistics%add(y)
    call expect(statistics%count() == 6 * ranks, "the count")
    call expect(all(abs(statistics%mean() - [3 * ranks + 0.5, 7.0]) < 1e-12), "the means")
    call expect(all(abs(statistics%variance() - [(36 * ranks**2 - 1) / 12d0, 0d0]) < 1e-12), &
                "the variances")
    call statistics%normalise(y)
    call team%mean(sum(y(1, :)**2) / 6, mean, weight=6)
    call expect(abs(mean - 1) < 1e-6, "normalise")
    call statistics%denormalise(y)
    call expect(all(abs(y(1, :) - cell) < 1e-5), "denormalise")
    call statistics%destroy()
  end subroutine
end program
