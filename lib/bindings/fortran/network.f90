!> A PyTorch module as a replica.
module lockstep_network_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  use lockstep_array_lists_m
  use lockstep_team_m
  use lockstep_replica_m
  implicit none
  private
  public :: lockstep_network

  !> It has every procedure of `lockstep_replica` too.
  !>
  !> Its passes take arrays whose axes are PyTorch's in reverse, as in `x(features, samples)`, in
  !> host or device memory. Several go in a list: `[lockstep_array(u), lockstep_array(v)]`. They are
  !> not collective, and wait for the stream only if an array is in host memory.
  type, extends(lockstep_replica) :: lockstep_network
    character(:), allocatable, private :: path
  contains
    procedure, private :: network_create
    generic :: create => network_create
    procedure :: forward => network_forward
    procedure :: backward => network_backward
  end type

contains

  !> Loads a package from `lockstep.torch.export`, or a TorchScript file, with its weights. The
  !> second needs a `loss` for `backward`: "mse", "l1", or another TorchScript file.
  !> Collective, between steps; waits for the ranks, the stream and the disk;
  !> fails on all: invalid_argument, mismatch, io, corrupt, unsupported, out_of_memory.
  subroutine network_create(model, team, path, loss, stream, result, compress, error_feedback, &
      reproducible, bucket_bytes, loss_scale, loss_scale_interval, max_skipped, check_every, &
      accumulation, stat)
    class(lockstep_network), intent(out) :: model
    type(lockstep_team), intent(in) :: team
    character(*), intent(in) :: path
    character(*), intent(in), optional :: loss
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(in), optional :: result, compress, accumulation
    logical, intent(in), optional :: error_feedback, reproducible
    class(*), intent(in), optional :: bucket_bytes, loss_scale_interval, max_skipped, check_every
    class(*), intent(in), optional :: loss_scale
    integer, intent(out), optional :: stat
    type(c_replica_options) :: options
    character(:), allocatable :: loss_name
    character(complaint_length) :: complaint
    complaint = ""
    call take_replica_options(options, complaint, stream, result, compress, error_feedback, &
        reproducible, bucket_bytes, loss_scale, loss_scale_interval, max_skipped, check_every, &
        accumulation)
    if (refused_by_any(team, complaint, stat)) return
    model%path = trim(path)
    loss_name = ""
    if (present(loss)) loss_name = loss
    call check(c_network_create(team%handle, to_c(path), options, to_c(loss_name), &
        model%handle), stat)
  end subroutine

  subroutine check_pass(model, status, complaint, stat)
    class(lockstep_network), intent(in) :: model
    integer(c_int), intent(in) :: status
    character(*), intent(in) :: complaint
    integer, intent(out), optional :: stat
    if (complaint /= "" .and. allocated(model%path)) then
      call check_explained(status, 'the network "' // model%path // '": ' // complaint, stat)
    else
      call check(status, stat)
    end if
  end subroutine

  !> Writes the module's outputs, in evaluation mode and with the current weights.
  !> Local; waits for the stream if an array is in host memory;
  !> fails here: invalid_argument, invalid_state.
  subroutine network_forward(model, input, output, stat)
    class(lockstep_network), intent(in) :: model
    type(*), dimension(..), target :: input, output
    integer, intent(out), optional :: stat
    type(array_list), target :: x, y
    character(complaint_length) :: complaint
    complaint = ""
    call take_arrays(x, input, "an input", complaint)
    call take_arrays(y, output, "an output", complaint)
    call check_pass(model, c_network_forward(model%handle, x%records, size(x%records), y%records, &
        size(y%records)), complaint, stat)
  end subroutine

  !> Adds a gradient to the current grain. With a `target`, it is that of the network's loss, in
  !> training mode. With an `output_gradient`, the call is the adjoint of `forward`, and writes the
  !> `input_gradient` if there is one. If it fails and is not repeated, the step fails on every
  !> rank.
  !> Local; waits for the stream if an array is in host memory;
  !> fails here: invalid_argument, invalid_state.
  subroutine network_backward(model, input, target, output_gradient, input_gradient, stat)
    class(lockstep_network), intent(in) :: model
    type(*), dimension(..), target :: input
    type(*), dimension(..), target, optional :: target, output_gradient, input_gradient
    integer, intent(out), optional :: stat
    type(array_list), target :: x, y, dx
    character(complaint_length) :: complaint
    integer(c_int) :: status
    complaint = ""
    call require(present(target) .neqv. present(output_gradient), &
        "backward takes either a target or an output_gradient", complaint)
    call require(.not. (present(target) .and. present(input_gradient)), &
        "backward gives an input_gradient only from an output_gradient", complaint)
    call take_arrays(x, input, "an input", complaint)
    if (present(target)) then
      call take_arrays(y, target, "a target", complaint)
      status = c_network_backward(model%handle, x%records, size(x%records), y%records, &
          size(y%records))
    else
      call take_arrays(y, output_gradient, "an output gradient", complaint)
      call take_arrays(dx, input_gradient, "an input gradient", complaint)
      status = c_network_backward_from(model%handle, x%records, size(x%records), y%records, &
          size(y%records), dx%records, size(dx%records))
    end if
    call check_pass(model, status, complaint, stat)
  end subroutine
end module
