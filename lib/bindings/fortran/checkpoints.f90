!> A folder of HDF5 checkpoints.
module lockstep_checkpoints_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_team_m
  use lockstep_replica_m
  use lockstep_optimizer_m
  use lockstep_lbfgs_m
  use lockstep_job_m
  use lockstep_reservoir_m
  use lockstep_statistics_m
  use lockstep_checkpoint_file_m
  implicit none
  private
  public :: lockstep_checkpoints, lockstep_rewind_folder

  !> Every rank tracks the same things, which must outlive it.
  type :: lockstep_checkpoints
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure :: create => checkpoints_create
    procedure :: destroy => checkpoints_destroy
    procedure :: track_array => checkpoints_track_array
    procedure :: track_rank_array => checkpoints_track_rank_array
    procedure :: track_distributed => checkpoints_track_distributed
    procedure :: track_rows => checkpoints_track_rows
    procedure :: set_rank_bytes => checkpoints_set_rank_bytes
    procedure :: rank_bytes => checkpoints_rank_bytes
    procedure :: untrack => checkpoints_untrack
    procedure :: peek_rows => checkpoints_peek_rows
    procedure :: set_text => checkpoints_set_text
    procedure :: text => checkpoints_text
    procedure :: peek => checkpoints_peek
    procedure :: restore => checkpoints_restore
    procedure :: rewind => checkpoints_rewind
    procedure :: save => checkpoints_save
    procedure :: due => checkpoints_due
    procedure :: on_commit => checkpoints_on_commit
    procedure :: wait => checkpoints_wait
    procedure :: poll => checkpoints_poll
    procedure :: step => checkpoints_step
    procedure :: restored_ranks => checkpoints_restored_ranks
    procedure, private :: track_replica, track_optimizer, track_lbfgs, track_sampler, &
        track_reservoir, track_statistics
    !> Under `prefix`, if given: a sub-group that keeps two models apart.
    generic :: track => track_replica, track_optimizer, track_lbfgs, track_sampler, &
        track_reservoir, track_statistics
  end type

contains

  !> Creates the folder if need be.
  !> Collective, between steps; waits for the ranks and the disk;
  !> fails on all: invalid_argument, mismatch, io.
  subroutine checkpoints_create(checkpoints, team, folder, keep, staging_bytes, read_only, stat, &
      gpu_staging_bytes, keep_every, interval, fresh)
    class(lockstep_checkpoints), intent(out) :: checkpoints
    type(lockstep_team), intent(in) :: team
    character(*), intent(in) :: folder
    class(*), intent(in), optional :: keep, staging_bytes, gpu_staging_bytes, keep_every, interval
    logical, intent(in), optional :: read_only, fresh
    integer, intent(out), optional :: stat
    type(c_checkpoint_options) :: options
    character(complaint_length) :: complaint
    complaint = ""
    options = lockstep_fortran_checkpoint_defaults()
    call take(options%keep, keep, "keep", complaint)
    call take(options%staging_bytes, staging_bytes, "staging_bytes", complaint)
    call take(options%gpu_staging_bytes, gpu_staging_bytes, "gpu_staging_bytes", complaint)
    call take(options%keep_every, keep_every, "keep_every", complaint)
    call take(options%interval, interval, "interval", complaint)
    if (present(fresh)) options%fresh = fresh
    if (present(read_only)) options%read_only = read_only
    if (refused_by_any(team, complaint, stat)) return
    call check(c_checkpoints_create(team%handle, to_c(folder), options, &
        checkpoints%handle), stat)
  end subroutine

  !> Commits the save in flight, and reports its failure.
  !> Collective; waits for the ranks and the disk; fails on all: io.
  subroutine checkpoints_destroy(checkpoints, stat)
    class(lockstep_checkpoints), intent(inout) :: checkpoints
    integer, intent(out), optional :: stat
    call check(c_checkpoints_destroy(checkpoints%handle), stat)
  end subroutine

  !> With room for more than the limit, so that the library sees a prefix that is too long as such.
  character(1033) function under(prefix)
    character(*), intent(in), optional :: prefix
    under = c_null_char
    if (present(prefix)) under = to_c(prefix(:min(len(prefix), len(under) - 1)))
  end function

  !> Saves and restores a replica, under `prefix` if there is one.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine track_replica(checkpoints, model, prefix, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    class(lockstep_replica), intent(in) :: model
    character(*), intent(in), optional :: prefix
    integer, intent(out), optional :: stat
    call check(c_checkpoints_track_replica(checkpoints%handle, under(prefix), &
        model%handle), stat)
  end subroutine

  !> Saves and restores an optimizer, under `prefix` if there is one.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine track_optimizer(checkpoints, optimizer, prefix, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    type(lockstep_optimizer), intent(in) :: optimizer
    character(*), intent(in), optional :: prefix
    integer, intent(out), optional :: stat
    call check(c_checkpoints_track_optimizer(checkpoints%handle, under(prefix), &
        optimizer%handle), stat)
  end subroutine

  !> Saves and restores the state of L-BFGS, under `prefix` if there is one.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine track_lbfgs(checkpoints, lbfgs, prefix, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    type(lockstep_lbfgs), intent(in) :: lbfgs
    character(*), intent(in), optional :: prefix
    integer, intent(out), optional :: stat
    call check(c_checkpoints_track_lbfgs(checkpoints%handle, under(prefix), lbfgs%handle), stat)
  end subroutine

  !> Saves and restores a sampler, under `prefix` if there is one.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine track_sampler(checkpoints, sampler, prefix, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    type(lockstep_sampler), intent(in) :: sampler
    character(*), intent(in), optional :: prefix
    integer, intent(out), optional :: stat
    call check(c_checkpoints_track_sampler(checkpoints%handle, under(prefix), &
        sampler%handle), stat)
  end subroutine

  !> Saves and restores a reservoir, under `prefix` if there is one.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine track_reservoir(checkpoints, reservoir, prefix, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    type(lockstep_reservoir), intent(in) :: reservoir
    character(*), intent(in), optional :: prefix
    integer, intent(out), optional :: stat
    call check(c_checkpoints_track_reservoir(checkpoints%handle, under(prefix), &
        reservoir%handle), stat)
  end subroutine

  !> Saves and restores statistics, under `prefix` if there is one.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine track_statistics(checkpoints, statistics, prefix, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    type(lockstep_statistics), intent(in) :: statistics
    character(*), intent(in), optional :: prefix
    integer, intent(out), optional :: stat
    call check(c_checkpoints_track_statistics(checkpoints%handle, under(prefix), &
        statistics%handle), stat)
  end subroutine

  !> Tracks an array or a scalar that is the same on every rank.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine checkpoints_track_array(checkpoints, name, array, stream, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: array
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    if (unusable(array, 'array "' // trim(name) // '"', stat)) return
    call check(c_checkpoints_track_array(checkpoints%handle, to_c(name), array%address, &
        array%type, array%rank, row_major(array), or_default(stream)), stat)
  end subroutine

  !> Tracks an array whose contents differ from rank to rank.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine checkpoints_track_rank_array(checkpoints, name, array, stream, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: array
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    if (unusable(array, 'array "' // trim(name) // '"', stat)) return
    call check(c_checkpoints_track_rank_array(checkpoints%handle, to_c(name), &
        array%address, array%type, array%rank, row_major(array), or_default(stream)), stat)
  end subroutine

  !> This rank's block of a global array of shape `global`. The block has `halo` cells on both sides
  !> of each axis, and `first` is the global index of its first interior cell. `count` is the size
  !> of the interior, for a block that is allocated larger.
  !> Collective, between steps; waits for the ranks;
  !> fails on all: invalid_argument, mismatch, limit.
  subroutine checkpoints_track_distributed(checkpoints, name, array, global, first, halo, count, &
      stream, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: array
    class(*), intent(in) :: global(:), first(:)
    class(*), intent(in), optional :: halo(:), count(:)
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    integer(c_int64_t), dimension(max_dimensions), target :: globals, firsts, halos, counts
    type(c_subdomain) :: subdomain
    character(complaint_length) :: complaint
    integer :: axes
    complaint = ""
    call require_usable(array, 'array "' // trim(name) // '"', complaint)
    ! The caller does not list the axis of a complex array's two parts, which is never cut.
    axes = array%rank
    if (axes == size(global) + 1 .and. array%shape(1) == 2) axes = size(global)
    globals = 2
    firsts = 1
    halos = 0
    counts = 2
    call take_axes(globals(:axes), global, "global", complaint)
    call take_axes(firsts(:axes), first, "first", complaint)
    if (present(halo)) call take_axes(halos(:axes), halo, "halo", complaint)
    if (present(count)) call take_axes(counts(:axes), count, "count", complaint)
    firsts = firsts - 1
    subdomain = c_subdomain(c_sizeof(subdomain), c_loc(globals), c_loc(firsts), c_loc(halos), &
        merge(c_loc(counts), c_null_ptr, present(count)))
    ! A rank that has a complaint still makes the call, so that it fails on the other ranks too.
    call check_explained(c_checkpoints_track_distributed(checkpoints%handle, to_c(name), &
        array%address, array%type, merge(array%rank, -1_c_int, complaint == ""), row_major(array), &
        subdomain, or_default(stream)), complaint, stat)
  end subroutine

  !> Converts an integer for each axis to the order of the C API, which has the slowest first.
  subroutine take_axes(values, numbers, name, complaint)
    integer(c_int64_t), intent(inout) :: values(:)
    class(*), intent(in) :: numbers(:)
    character(*), intent(in) :: name
    character(*), intent(inout) :: complaint
    if (size(numbers) /= size(values)) then
      call require(.false., "`" // name // "` has " // trim(decimal(size(numbers))) // &
          " elements, but the array has " // trim(decimal(size(values))) // " axes", complaint)
      return
    end if
    select type (numbers)
    type is (integer(c_int32_t))
      values = numbers(size(values):1:-1)
    type is (integer(c_int64_t))
      values = numbers(size(values):1:-1)
    class default
      call require(.false., "`" // name // "` must be integers of 32 or 64 bits", complaint)
    end select
  end subroutine

  !> Rows whose number differs by rank and changes. They are the array's last index, and the first
  !> `count` are in use. `save` reads `count` and `restore` sets it, so it must be a target.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine checkpoints_track_rows(checkpoints, name, array, count, stream, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    type(lockstep_array), intent(in) :: array
    integer(c_int64_t), pointer, intent(in) :: count
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    if (unusable(array, 'array "' // trim(name) // '"', stat)) return
    call check(c_checkpoints_track_rows(checkpoints%handle, to_c(name), array%address, &
        array%type, array%rank, row_major(array), count, or_default(stream)), stat)
  end subroutine

  !> Keeps a copy of bytes that differ from rank to rank, to save and restore. A later call with the
  !> same name replaces it.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine checkpoints_set_rank_bytes(checkpoints, name, bytes, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name, bytes
    integer, intent(out), optional :: stat
    call check(c_checkpoints_set_rank_bytes(checkpoints%handle, to_c(name), bytes, &
        len(bytes, c_int64_t)), stat)
  end subroutine

  !> The bytes of this name, as they were last set or restored.
  !> Local; no wait; fails here: invalid_argument.
  function checkpoints_rank_bytes(checkpoints, name, stat) result(bytes)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    character(:), allocatable :: bytes
    character(kind=c_char), pointer :: letters(:)
    type(c_ptr) :: address
    integer(c_int64_t) :: length
    address = c_checkpoints_rank_bytes(checkpoints%handle, to_c(name), length)
    if (failed(stat)) length = 0
    allocate (character(length) :: bytes)
    if (length == 0) return
    call c_f_pointer(address, letters, [length])
    bytes = transfer(letters, bytes)
  end function

  !> Forgets the arrays, text and bytes of this name, so that it can be tracked again.
  !> Local; no wait; fails here: invalid_argument.
  subroutine checkpoints_untrack(checkpoints, name, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    call check(c_checkpoints_untrack(checkpoints%handle, to_c(name)), stat)
  end subroutine

  !> Keeps a copy of `text`, to save and restore. A later call with the same name replaces it.
  !> Local; no wait; fails here: invalid_argument, limit.
  subroutine checkpoints_set_text(checkpoints, name, text, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name, text
    integer, intent(out), optional :: stat
    call check(c_checkpoints_set_text(checkpoints%handle, to_c(name), text // c_null_char), &
        stat)
  end subroutine

  !> The text of this name, as it was last set or restored.
  !> Local; no wait; fails here: invalid_argument.
  function checkpoints_text(checkpoints, name, stat) result(text)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_checkpoints_text(checkpoints%handle, to_c(name)))
    call check_last(stat)
  end function

  !> What the checkpoint that `restore` would try first holds.
  !> Collective, between steps; waits for the ranks and the disk; fails on all: io, corrupt.
  subroutine checkpoints_peek(checkpoints, arrays, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    type(lockstep_array_info), allocatable, intent(out) :: arrays(:)
    integer, intent(out), optional :: stat
    type(c_ptr) :: first
    call check(c_checkpoints_peek(checkpoints%handle, first), stat)
    arrays = array_list(first)
  end subroutine

  !> The number of rows that this rank would get from that checkpoint.
  !> Collective, between steps; waits for the ranks and the disk;
  !> fails on all: invalid_argument, io, corrupt.
  subroutine checkpoints_peek_rows(checkpoints, name, count, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    character(*), intent(in) :: name
    integer(c_int64_t), intent(out) :: count
    integer, intent(out), optional :: stat
    call check(c_checkpoints_peek_rows(checkpoints%handle, to_c(name), count), stat)
  end subroutine

  !> Restores the newest good checkpoint. `restored` is false only if there is none.
  !> Collective, between steps; waits for the ranks, the stream and the disk;
  !> fails on all: invalid_state, mismatch, io, corrupt, unsupported.
  subroutine checkpoints_restore(checkpoints, restored, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    logical, intent(out), optional :: restored
    integer, intent(out), optional :: stat
    logical(c_bool) :: flag
    call check(c_checkpoints_restore(checkpoints%handle, flag), stat)
    if (present(restored)) restored = flag
  end subroutine

  !> Restores `step`, and moves the later checkpoints to a sub-folder "set-aside-N".
  !> Collective, between steps; waits for the ranks, the stream and the disk;
  !> fails on all: invalid_argument, invalid_state, mismatch, io, corrupt;
  !> fails here: invalid_argument.
  subroutine checkpoints_rewind(checkpoints, step, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    class(*), intent(in) :: step
    integer, intent(out), optional :: stat
    integer(c_int64_t) :: value
    if (not_integer(value, step, "step", stat)) return
    call check(c_checkpoints_rewind(checkpoints%handle, value), stat)
  end subroutine

  !> Verifies the checkpoint of `step`, and sets the later ones aside. It needs no team.
  !> Local; waits for the disk; fails here: invalid_argument, io, corrupt.
  subroutine lockstep_rewind_folder(folder, step, stat)
    character(*), intent(in) :: folder
    class(*), intent(in) :: step
    integer, intent(out), optional :: stat
    integer(c_int64_t) :: value
    if (not_integer(value, step, "step", stat)) return
    call check(c_rewind_folder(to_c(folder), value), stat)
  end subroutine

  !> Takes a snapshot and writes it in the background. The checkpoint with the lowest finite `score`
  !> so far, on rank 0, is also kept in the sub-folder "best".
  !> Collective, between steps;
  !> waits for the ranks, the stream, and the disk if staging is full or a save is in flight;
  !> fails on all: invalid_argument, invalid_state, mismatch, io, out_of_memory;
  !> fails here: invalid_argument.
  subroutine checkpoints_save(checkpoints, step, stat, score)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    class(*), intent(in) :: step
    integer, intent(out), optional :: stat
    class(*), intent(in), optional :: score
    integer(c_int64_t) :: value
    real(c_double) :: real_score
    if (not_integer(value, step, "step", stat)) return
    if (.not. present(score)) then
      call check(c_checkpoints_save(checkpoints%handle, value), stat)
    else if (.not. not_real(real_score, score, "score", stat)) then
      call check(c_checkpoints_save_scored(checkpoints%handle, value, real_score), stat)
    end if
  end subroutine

  !> Whether the option `interval` has passed since the last save or restore.
  !> Collective, between steps; waits for the ranks; fails on all: invalid_state.
  subroutine checkpoints_due(checkpoints, due, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    logical, intent(out) :: due
    integer, intent(out), optional :: stat
    logical(c_bool) :: flag
    call check(c_checkpoints_due(checkpoints%handle, flag), stat)
    due = flag
  end subroutine

  !> `callback` is c_funloc of a bind(c) subroutine that takes a 64-bit step and `context` by value,
  !> or c_null_funptr. It is called once for each committed save, and must make no collective call.
  !> Local; no wait; no errors.
  subroutine checkpoints_on_commit(checkpoints, callback, context, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    type(c_funptr), intent(in) :: callback
    type(c_ptr), intent(in) :: context
    integer, intent(out), optional :: stat
    call check(c_checkpoints_on_commit(checkpoints%handle, callback, context), stat)
  end subroutine

  !> Returns once the save in flight is committed.
  !> Collective, between steps; waits for the ranks and the disk; fails on all: io.
  subroutine checkpoints_wait(checkpoints, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    integer, intent(out), optional :: stat
    call check(c_checkpoints_wait(checkpoints%handle), stat)
  end subroutine

  !> Advances the save in flight, and never waits. `done` is true once the save is over; if it
  !> failed, the next `wait` or `save` says so.
  !> Local; no wait; fails here: timeout, peer_failed.
  subroutine checkpoints_poll(checkpoints, done, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    logical, intent(out), optional :: done
    integer, intent(out), optional :: stat
    logical(c_bool) :: flag
    call check(c_checkpoints_poll(checkpoints%handle, flag), stat)
    if (present(done)) done = flag
  end subroutine

  !> The step last restored or saved, or -1. Local; no wait; no errors.
  integer(c_int64_t) function checkpoints_step(checkpoints, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    integer, intent(out), optional :: stat
    checkpoints_step = c_checkpoints_step(checkpoints%handle)
    call check_last(stat)
  end function

  !> The size of the team that saved the checkpoint last restored, or 0.
  !> Local; no wait; no errors.
  integer function checkpoints_restored_ranks(checkpoints, stat)
    class(lockstep_checkpoints), intent(in) :: checkpoints
    integer, intent(out), optional :: stat
    checkpoints_restored_ranks = c_checkpoints_restored_ranks(checkpoints%handle)
    call check_last(stat)
  end function
end module
