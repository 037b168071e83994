!> A rank's copy of a model, and the reduction of its gradients.
module lockstep_replica_m
  use, intrinsic :: iso_c_binding
  use lockstep_constants_m
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_grains_m
  use lockstep_team_m
  use lockstep_tensors_m
  implicit none
  private
  public :: lockstep_replica, lockstep_step_results, require_id, take_replica_options

  !> The outcome of one step, for a log.
  type :: lockstep_step_results
    integer(c_int64_t) :: step = 0  !< Counted across resumes. 0 if no step has results yet.
    real(c_double) :: loss = 0, weight = 0, gradient_norm = 0
    integer(c_int64_t) :: skipped_steps = 0
  end type

  !> A tensor's id is its place in the array that the replica was made from.
  type :: lockstep_replica
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure, private :: replica_create
    generic :: create => replica_create
    procedure :: destroy => replica_destroy
    procedure :: size => replica_size
    procedure :: find => replica_find
    procedure :: tensor => replica_tensor
    procedure :: stream => replica_stream
    procedure :: values => replica_values
    procedure :: gradient => replica_gradient
    procedure :: replicate => replica_replicate
    procedure :: load => replica_load
    procedure :: export => replica_export
    procedure :: changed => replica_changed
    procedure :: on_update => replica_on_update
    procedure :: observe => replica_observe
    procedure :: reduce_method => replica_reduce_method
    procedure :: frozen => replica_frozen
    procedure :: broadcast_buffers => replica_broadcast_buffers
    procedure :: average_buffers => replica_average_buffers
    procedure :: check_identical => replica_check_identical
    procedure :: freeze => replica_freeze
    procedure :: begin => replica_begin
    procedure :: in_grain => replica_in_grain
    procedure :: set_weight => replica_set_weight
    procedure :: add_loss => replica_add_loss
    procedure :: loss_slot => replica_loss_slot
    procedure :: loss_scale => replica_loss_scale
    procedure :: ready => replica_ready
    procedure :: hand_over => replica_hand_over
    procedure :: add_rows => replica_add_rows
    procedure :: finish => replica_finish
    procedure :: assess => replica_assess
    procedure :: clear => replica_clear
    procedure :: loss => replica_loss
    procedure :: weight => replica_weight
    procedure :: gradient_norm => replica_gradient_norm
    procedure :: gradient_norm_of => replica_gradient_norm_of
    procedure :: latest => replica_latest
    procedure :: idle => replica_idle
    procedure :: used => replica_used
    procedure :: nonfinite_tensor => replica_nonfinite_tensor
    procedure :: skipped_steps => replica_skipped_steps
    procedure :: rows => replica_rows
  end type

contains

  !> Every rank lists the same tensors, in the order that the forward pass uses them.
  !> Collective, between steps; waits for the ranks and the stream;
  !> fails on all: invalid_argument, mismatch, limit, unsupported, out_of_memory.
  subroutine replica_create(model, team, tensors, stream, grain, result, compress, error_feedback, &
      reproducible, overlap, bucket_bytes, loss_scale, loss_scale_interval, max_skipped, &
      check_every, stat, accumulation)
    class(lockstep_replica), intent(out) :: model
    type(lockstep_team), intent(in) :: team
    type(lockstep_tensor), intent(in) :: tensors(:)
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(in), optional :: grain, result, compress, accumulation
    logical, intent(in), optional :: error_feedback, reproducible, overlap
    class(*), intent(in), optional :: bucket_bytes, loss_scale_interval, max_skipped, check_every
    class(*), intent(in), optional :: loss_scale
    integer, intent(out), optional :: stat
    type(c_replica_options) :: options
    type(c_tensor), allocatable :: records(:)
    character(len(tensors%name) + 1), allocatable, target :: names(:)
    integer(c_int64_t), allocatable, target :: shapes(:, :)
    character(complaint_length) :: complaint
    integer :: i

    complaint = ""
    allocate (records(size(tensors)), names(size(tensors)), shapes(max_dimensions, size(tensors)))
    do i = 1, size(tensors)
      call require_usable_tensor(tensors(i), complaint)
      records(i) = tensor_to_c(tensors(i), names(i), shapes(:, i))
    end do
    call take_replica_options(options, complaint, stream, result, compress, error_feedback, &
        reproducible, bucket_bytes, loss_scale, loss_scale_interval, max_skipped, check_every, &
        accumulation)
    if (present(grain)) options%grain = grain
    if (present(overlap)) options%overlap = overlap
    if (refused_by_any(team, complaint, stat)) return
    call check(c_replica_create(team%handle, records, size(records), options, &
        model%handle), stat)
  end subroutine

  !> The options that a network has too.
  subroutine take_replica_options(options, complaint, stream, result, compress, error_feedback, &
      reproducible, bucket_bytes, loss_scale, loss_scale_interval, max_skipped, check_every, &
      accumulation)
    type(c_replica_options), intent(out) :: options
    character(*), intent(inout) :: complaint
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(in), optional :: result, compress, accumulation
    logical, intent(in), optional :: error_feedback, reproducible
    class(*), intent(in), optional :: bucket_bytes, loss_scale_interval, max_skipped, check_every
    class(*), intent(in), optional :: loss_scale
    options = lockstep_fortran_replica_defaults()
    if (present(stream)) options%stream = stream
    if (present(result)) options%result = result
    if (present(compress)) options%compress = compress
    if (present(accumulation)) options%accumulation = accumulation
    if (present(error_feedback)) options%error_feedback = error_feedback
    if (present(reproducible)) options%reproducible = reproducible
    call take(options%bucket_bytes, bucket_bytes, "bucket_bytes", complaint)
    call take(options%loss_scale, loss_scale, "loss_scale", complaint)
    call take(options%loss_scale_interval, loss_scale_interval, "loss_scale_interval", complaint)
    call take(options%max_skipped, max_skipped, "max_skipped", complaint)
    call take(options%check_every, check_every, "check_every", complaint)
  end subroutine

  !> Ends the replica.
  !> Collective; waits for the ranks only if the team ends with it; fails on all: mismatch.
  subroutine replica_destroy(model, stat)
    class(lockstep_replica), intent(inout) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_destroy(model%handle), stat)
  end subroutine

  !> Complains in Fortran's numbering, unless `id` is that of one of `count` tensors.
  subroutine require_id(id, count, complaint)
    integer, intent(in) :: id, count
    character(*), intent(inout) :: complaint
    if (id >= 1 .and. id <= count) return
    call require(.false., "there is no tensor " // trim(decimal(id)) // "; ids run from 1 to " // &
        decimal(count), complaint)
  end subroutine

  !> Whether there is no such tensor, which it then reports.
  logical function unknown(model, id, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    character(80) :: complaint
    integer :: count
    count = model%size(stat)
    unknown = id < 1 .or. id > count
    if (.not. unknown .or. count < 0) return
    complaint = ""
    call require_id(id, count, complaint)
    unknown = refused(complaint, stat)
  end function

  !> The number of tensors. Local; no wait; no errors.
  integer function replica_size(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    replica_size = c_replica_size(model%handle)
    call check_last(stat)
  end function

  !> The id of the tensor of this name. Local; no wait; fails here: invalid_argument.
  integer function replica_find(model, name, stat) result(id)
    class(lockstep_replica), intent(in) :: model
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    id = c_replica_find(model%handle, to_c(name)) + 1
    call check_last(stat)
  end function

  !> A tensor as it was described. Local; no wait; fails here: invalid_argument.
  type(lockstep_tensor) function replica_tensor(model, id, stat) result(tensor)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    type(c_tensor), pointer :: record
    if (unknown(model, id, stat)) return
    call c_f_pointer(c_replica_tensor(model%handle, id - 1), record)
    tensor = tensor_from_c(record)
  end function

  !> The stream that orders the replica's work. Local; no wait; no errors.
  integer(c_intptr_t) function replica_stream(model, stat) result(stream)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    stream = c_replica_stream(model%handle)
    call check_last(stat)
  end function

  !> A tensor's memory on the team's device. No address ever changes.
  !> Local; no wait; fails here: invalid_argument.
  type(lockstep_array) function replica_values(model, id, stat) result(array)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    type(c_tensor), pointer :: record
    if (unknown(model, id, stat)) return
    call c_f_pointer(c_replica_tensor(model%handle, id - 1), record)
    array = from_row_major(c_replica_values(model%handle, id - 1), record%type, &
        record%dimensions, record%shape)
    call check_last(stat)
  end function

  !> Only add to it, between `begin` and `ready`. After `finish` it is the reduced gradient.
  !> Local; no wait; fails here: invalid_argument.
  type(lockstep_array) function replica_gradient(model, id, stat) result(array)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    type(c_tensor), pointer :: record
    if (unknown(model, id, stat)) return
    call c_f_pointer(c_replica_tensor(model%handle, id - 1), record)
    array = from_row_major(c_replica_gradient(model%handle, id - 1), record%gradient_type, &
        record%dimensions, record%shape)
    call check_last(stat)
  end function

  !> Copies the root's parameters, tables and buffers to every rank.
  !> Collective, between steps; waits for the ranks, unless NCCL queues it;
  !> fails on all: invalid_argument.
  subroutine replica_replicate(model, root, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in), optional :: root
    integer, intent(out), optional :: stat
    call check(c_replica_replicate(model%handle, or_else(root, 0)), stat)
  end subroutine

  !> Loads tensors by name from HDF5 or safetensors. `missing` lists the ids left out.
  !> Collective, between steps; waits for the ranks, the stream and the disk;
  !> fails on all: invalid_argument, invalid_state, mismatch, io, corrupt.
  subroutine replica_load(model, path, strict, group, missing, stat, strip_prefix, &
      skip_mismatched, allow_untied)
    class(lockstep_replica), intent(in) :: model
    character(*), intent(in) :: path
    logical, intent(in), optional :: strict, skip_mismatched, allow_untied
    character(*), intent(in), optional :: group, strip_prefix
    integer, allocatable, intent(out), optional :: missing(:)
    integer, intent(out), optional :: stat
    type(c_load_options) :: options
    character(:), allocatable, target :: place, prefix
    logical(c_bool), allocatable :: lacking(:)
    integer :: id
    options = c_load_options(c_sizeof(options), .true., c_null_ptr, c_null_ptr, .false., .false.)
    if (present(skip_mismatched)) options%skip_mismatched = skip_mismatched
    if (present(allow_untied)) options%allow_untied = allow_untied
    if (present(strip_prefix)) then
      prefix = to_c(strip_prefix)
      options%strip_prefix = c_loc(prefix)
    end if
    if (present(strict)) options%strict = strict
    if (present(group)) then
      place = to_c(group)
      options%group = c_loc(place)
    end if
    allocate (lacking(model%size(stat)), source=.false._c_bool)
    call check(c_replica_load(model%handle, to_c(path), options, lacking), stat)
    if (present(missing)) missing = pack([(id, id=1, size(lacking))], lacking)
  end subroutine

  !> Writes the parameters, tables and buffers as safetensors. `type` is a constant such as
  !> `lockstep_export_bf16`.
  !> Collective, between steps; waits for the ranks, the stream and the disk;
  !> fails on all: invalid_argument, io; fails here: invalid_argument.
  subroutine replica_export(model, path, type, shard_bytes, stat)
    class(lockstep_replica), intent(in) :: model
    character(*), intent(in) :: path
    integer, intent(in), optional :: type
    class(*), intent(in), optional :: shard_bytes
    integer, intent(out), optional :: stat
    type(c_export_options) :: options
    character(complaint_length) :: complaint
    complaint = ""
    options = lockstep_fortran_export_defaults()
    if (present(type)) options%type = type
    call take(options%shard_bytes, shard_bytes, "shard_bytes", complaint)
    if (refused(complaint, stat)) return
    call check(c_replica_export(model%handle, to_c(path), options), stat)
  end subroutine

  !> Says that every rank has written the same new values. Local; no wait; no errors.
  subroutine replica_changed(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_changed(model%handle), stat)
  end subroutine

  !> `callback` is c_funloc of a bind(c) subroutine that takes `context` by value, or c_null_funptr.
  !> Local; no wait; no errors.
  subroutine replica_on_update(model, callback, context, stat)
    class(lockstep_replica), intent(in) :: model
    type(c_funptr), intent(in) :: callback
    type(c_ptr), intent(in) :: context
    integer, intent(out), optional :: stat
    call check(c_replica_on_update(model%handle, callback, context), stat)
  end subroutine

  !> `observer` is c_funloc of a bind(c) function that takes an event and `context` by value, and
  !> returns a status.
  !> Local; no wait; fails here: invalid_argument.
  subroutine replica_observe(model, observer, context, stat)
    class(lockstep_replica), intent(in) :: model
    type(c_funptr), intent(in) :: observer
    type(c_ptr), intent(in) :: context
    integer, intent(out), optional :: stat
    call check(c_replica_observe(model%handle, observer, context), stat)
  end subroutine

  !> How steps are reduced. Ask between steps. Local; no wait; no errors.
  integer function replica_reduce_method(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    replica_reduce_method = c_replica_reduce_method(model%handle)
    call check_last(stat)
  end function

  !> Whether a tensor is frozen now. Local; no wait; fails here: invalid_argument.
  logical function replica_frozen(model, id, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    replica_frozen = .false.
    if (unknown(model, id, stat)) return
    replica_frozen = c_replica_frozen(model%handle, id - 1)
    call check_last(stat)
  end function

  !> Gives every rank the root's buffers.
  !> Collective, between steps; waits for the ranks, unless NCCL queues it;
  !> fails on all: invalid_argument.
  subroutine replica_broadcast_buffers(model, root, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in), optional :: root
    integer, intent(out), optional :: stat
    call check(c_replica_broadcast_buffers(model%handle, or_else(root, 0)), stat)
  end subroutine

  !> Averages floating-point buffers, and gives the others rank 0's values.
  !> Collective, between steps; waits for the ranks, unless NCCL queues it; fails on all: mismatch.
  subroutine replica_average_buffers(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_average_buffers(model%handle), stat)
  end subroutine

  !> Checks that parameters and tables match on all ranks, bit for bit.
  !> Collective, between steps; waits for the ranks and the stream; fails on all: drift.
  subroutine replica_check_identical(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_check_identical(model%handle), stat)
  end subroutine

  !> A frozen tensor is neither awaited nor updated. Call it on every rank, between steps.
  !> Local; no wait; fails here: invalid_argument, invalid_state.
  subroutine replica_freeze(model, id, frozen, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    logical, intent(in), optional :: frozen
    integer, intent(out), optional :: stat
    logical(c_bool) :: flag
    if (unknown(model, id, stat)) return
    flag = .true.
    if (present(frozen)) flag = frozen
    call check(c_replica_freeze(model%handle, id - 1, flag), stat)
  end subroutine

  !> Opens a grain.
  !> Local; no wait; fails here: invalid_argument, invalid_state, unsupported, timeout, peer_failed.
  subroutine replica_begin(model, grain, stat)
    class(lockstep_replica), intent(in) :: model
    type(lockstep_grain), intent(in), optional :: grain
    integer, intent(out), optional :: stat
    type(c_grain) :: record
    record = c_grain(0, 1, .true., 0, c_null_ptr, 0)
    if (present(grain)) then
      if (grain%index < 1) then
        if (refused("grains are numbered from 1", stat)) return
      end if
      record = grain_to_c(grain)
    end if
    call check(c_replica_begin(model%handle, record), stat)
  end subroutine

  !> Whether this rank is between `begin` and the end of its step. Local; no wait; no errors.
  logical function replica_in_grain(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    replica_in_grain = c_replica_in_grain(model%handle)
    call check_last(stat)
  end function

  !> Changes the weight of the current grain, before its first `ready`.
  !> Local; no wait; fails here: invalid_argument, invalid_state, unsupported.
  subroutine replica_set_weight(model, weight, stat)
    class(lockstep_replica), intent(in) :: model
    class(*), intent(in) :: weight
    integer, intent(out), optional :: stat
    real(c_double) :: value
    if (not_real(value, weight, "weight", stat)) return
    call check(c_replica_set_weight(model%handle, value), stat)
  end subroutine

  !> Adds to the current grain's loss, which is a sum or a mean as its gradient is.
  !> Local; no wait; fails here: invalid_state.
  subroutine replica_add_loss(model, loss, stat)
    class(lockstep_replica), intent(in) :: model
    class(*), intent(in) :: loss
    integer, intent(out), optional :: stat
    real(c_double) :: value
    if (not_real(value, loss, "loss", stat)) return
    call check(c_replica_add_loss(model%handle, value), stat)
  end subroutine

  !> An f64 scalar on the team's device, for kernels to add the loss to.
  !> Local; no wait; no errors.
  type(lockstep_array) function replica_loss_slot(model, stat) result(array)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    array = from_row_major(c_replica_loss_slot(model%handle), lockstep_f64, 0, c_null_ptr)
    call check_last(stat)
  end function

  !> An f32 scalar on the team's device: the factor to apply to every gradient.
  !> Local; no wait; no errors.
  type(lockstep_array) function replica_loss_scale(model, stat) result(array)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    array = from_row_major(c_replica_loss_scale(model%handle), lockstep_f32, 0, c_null_ptr)
    call check_last(stat)
  end function

  !> Says that the current grain adds no more to this gradient, which was written on `stream`.
  !> Local; no wait; fails here: invalid_argument, invalid_state.
  subroutine replica_ready(model, id, stream, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    if (unknown(model, id, stat)) return
    if (present(stream)) then
      call check(c_replica_ready_on(model%handle, id - 1, stream), stat)
    else
      call check(c_replica_ready(model%handle, id - 1), stat)
    end if
  end subroutine

  !> Like `ready`, for a gradient in the caller's array on the team's device. The library may
  !> overwrite it. It is the caller's again after the next `begin`, `clear` or optimizer's `step`.
  !> Local; no wait; fails here: invalid_argument, invalid_state.
  subroutine replica_hand_over(model, id, gradient, stream, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    type(lockstep_array), intent(in) :: gradient
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(lockstep_array) :: expected
    character(complaint_length) :: complaint
    complaint = ""
    expected = model%gradient(id, stat)
    if (present(stat)) then
      if (stat /= 0) return
    end if
    call require_usable(gradient, "hand_over's `gradient`", complaint)
    call require(gradient%type == expected%type .and. elements(gradient) == elements(expected), &
        "hand_over takes an array of the gradient's type and size", complaint)
    if (refused(complaint, stat)) return
    if (present(stream)) then
      call check(c_replica_hand_over_on(model%handle, id - 1, gradient%address, stream), stat)
    else
      call check(c_replica_hand_over(model%handle, id - 1, gradient%address), stat)
    end if
  end subroutine

  !> Adds `values(..., i)` to row `indices(i)` of a table's gradient. Both are on the team's device.
  !> Local; no wait; fails here: invalid_argument, invalid_state.
  subroutine replica_add_rows(model, id, indices, values, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    type(*), dimension(..), target :: indices, values
    integer, intent(out), optional :: stat
    type(lockstep_array) :: rows, added, expected
    type(c_tensor), pointer :: record
    character(complaint_length) :: complaint
    complaint = ""
    rows = array_of(indices)
    added = array_of(values)
    if (unknown(model, id, stat)) return
    call require_usable(rows, "add_rows's `indices`", complaint)
    call require_usable(added, "add_rows's `values`", complaint)
    call c_f_pointer(c_replica_tensor(model%handle, id - 1), record)
    expected = rows_of(record, c_null_ptr, int(record%gradient_type), elements(rows))
    call require(rows%type == lockstep_i64 .and. added%type == expected%type .and. &
        elements(added) == elements(expected), &
        "add_rows takes 64-bit indices, and for each a row of the gradient's type", complaint)
    if (refused(complaint, stat)) return
    call check(c_replica_add_rows(model%handle, id - 1, rows%address, added%address, &
        elements(rows), first_row=1_c_int64_t), stat)
  end subroutine

  type(lockstep_array) function rows_of(table, address, type, count) result(array)
    type(c_tensor), intent(in) :: table
    type(c_ptr), intent(in) :: address
    integer, intent(in) :: type
    integer(c_int64_t), intent(in) :: count
    array = from_row_major(address, type, table%dimensions, table%shape)
    if (array%rank > 0) array%shape(array%rank) = count
  end function

  !> Completes the reduction. A second call does nothing.
  !> Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
  !> fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  subroutine replica_finish(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_finish(model%handle), stat)
  end subroutine

  !> Gives the loss and the norm, for a choice between the optimizer's step and skip.
  !> Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
  !> fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported.
  subroutine replica_assess(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_assess(model%handle), stat)
  end subroutine

  !> Discards a finished gradient, so that the next step can begin.
  !> Local; no wait; fails here: invalid_state.
  subroutine replica_clear(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_clear(model%handle), stat)
  end subroutine

  !> The loss of the last finished step, which is the same on every rank.
  !> Local; waits for the stream; fails here: timeout, peer_failed.
  real(c_double) function replica_loss(model, stat) result(loss)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_loss(model%handle, loss), stat)
  end function

  !> The total weight of the global batch.
  !> Local; waits for the stream; fails here: timeout, peer_failed.
  real(c_double) function replica_weight(model, stat) result(weight)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_weight(model%handle, weight), stat)
  end function

  !> The global L2 norm of the last step's gradient, before clipping.
  !> Local; waits for the stream; fails here: timeout, peer_failed.
  real(c_double) function replica_gradient_norm(model, stat) result(gradient_norm)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_gradient_norm(model%handle, gradient_norm), stat)
  end function

  !> Whether no rank had a grain. Ranks that run out of data step until it is true.
  !> Local; waits for the stream; fails here: timeout, peer_failed.
  logical function replica_idle(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    logical(c_bool) :: answer
    call check(c_replica_idle(model%handle, answer), stat)
    replica_idle = answer
  end function

  !> The L2 norm of one parameter's or table's gradient. Only between steps.
  !> Local; waits for the stream; fails here: invalid_argument, invalid_state.
  real(c_double) function replica_gradient_norm_of(model, id, stat) result(norm)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    norm = -1
    if (unknown(model, id, stat)) return
    call check(c_replica_gradient_norm_of(model%handle, id - 1, norm), stat)
  end function

  !> The results of the newest step that the device has got through.
  !> Local; no wait; fails here: timeout, peer_failed.
  type(lockstep_step_results) function replica_latest(model, stat) result(results)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    type(c_step_results), pointer :: record
    call c_f_pointer(c_replica_latest(model%handle), record)
    if (failed(stat)) return
    results = lockstep_step_results(record%step, record%loss, record%weight, &
        record%gradient_norm, record%skipped_steps)
  end function

  !> Whether any rank had a gradient for a tensor in the last step.
  !> Local; waits for the stream; fails here: invalid_argument.
  logical function replica_used(model, id, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    logical(c_bool) :: answer
    answer = .false.
    if (.not. unknown(model, id, stat)) call check(c_replica_used(model%handle, id - 1, &
        answer), stat)
    replica_used = answer
  end function

  !> The first tensor with a NaN or an infinity in its gradient, or 0 if there is none.
  !> Local; waits for the stream; fails here: timeout, peer_failed.
  integer function replica_nonfinite_tensor(model, stat)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    integer(c_int) :: answer
    call check(c_replica_nonfinite_tensor(model%handle, answer), stat)
    replica_nonfinite_tensor = answer + 1
  end function

  !> How many steps have been skipped, for any reason.
  !> Local; waits for the stream; fails here: timeout, peer_failed.
  integer(c_int64_t) function replica_skipped_steps(model, stat) result(skipped_steps)
    class(lockstep_replica), intent(in) :: model
    integer, intent(out), optional :: stat
    call check(c_replica_skipped_steps(model%handle, skipped_steps), stat)
  end function

  !> A table's reduced gradient, after `finish`. `indices` ascend, and are copied to the host.
  !> Local; waits for the stream; fails here: invalid_argument, invalid_state.
  subroutine replica_rows(model, team, id, indices, values, stat)
    class(lockstep_replica), intent(in) :: model
    type(lockstep_team), intent(in) :: team
    integer, intent(in) :: id
    integer(c_int64_t), allocatable, intent(out), target :: indices(:)
    type(lockstep_array), intent(out) :: values
    integer, intent(out), optional :: stat
    type(c_tensor), pointer :: record
    type(c_ptr) :: first_index, first_value
    integer(c_int64_t) :: count
    if (unknown(model, id, stat)) return
    call c_f_pointer(c_replica_tensor(model%handle, id - 1), record)
    call check(c_replica_rows(model%handle, id - 1, first_index, first_value, count), stat)
    if (failed(stat)) return
    values = rows_of(record, first_value, merge(lockstep_f64, lockstep_f32, &
        record%type == lockstep_f64), count)
    allocate (indices(count), source=0_c_int64_t)
    call team%copy(indices, lockstep_array(first_index, lockstep_i64, [count]), model%stream(), &
        stat)
    indices = indices + 1
  end subroutine
end module
