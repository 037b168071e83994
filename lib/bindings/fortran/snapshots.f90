!> Consistent copies of a replica for other threads. Nothing here is collective.
module lockstep_snapshots_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_replica_m
  implicit none
  private
  public :: lockstep_snapshots

  !> Neither the thread that steps nor a reader ever waits for the other's stream.
  type :: lockstep_snapshots
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure :: create => snapshots_create
    procedure :: destroy => snapshots_destroy
    procedure :: bytes => snapshots_bytes
    procedure :: offset => snapshots_offset
    procedure :: publish => snapshots_publish
    procedure :: read => snapshots_read
  end type

contains

  !> Keeps `slots` copies of the model on the team's device, from 2 to 1,024.
  !> Local; no wait; fails here: invalid_argument, out_of_memory.
  subroutine snapshots_create(snapshots, model, slots, stat)
    class(lockstep_snapshots), intent(out) :: snapshots
    class(lockstep_replica), intent(in) :: model
    integer, intent(in), optional :: slots
    integer, intent(out), optional :: stat
    call check(c_snapshots_create(model%handle, or_else(slots, 2), snapshots%handle), stat)
  end subroutine

  !> Frees the copies.
  !> Local; waits for the streams of unfinished reads; no errors.
  subroutine snapshots_destroy(snapshots, stat)
    class(lockstep_snapshots), intent(inout) :: snapshots
    integer, intent(out), optional :: stat
    call check(c_snapshots_destroy(snapshots%handle), stat)
  end subroutine

  !> The size of a snapshot. Local; no wait; no errors.
  integer(c_int64_t) function snapshots_bytes(snapshots, stat)
    class(lockstep_snapshots), intent(in) :: snapshots
    integer, intent(out), optional :: stat
    snapshots_bytes = c_snapshots_bytes(snapshots%handle)
    call check_last(stat)
  end function

  !> The bytes that come before a tensor in a snapshot.
  !> Local; no wait; fails here: invalid_argument.
  integer(c_int64_t) function snapshots_offset(snapshots, id, stat) result(offset)
    class(lockstep_snapshots), intent(in) :: snapshots
    integer, intent(in) :: id
    integer, intent(out), optional :: stat
    offset = c_snapshots_offset(snapshots%handle, id - 1)
    call check_last(stat)
  end function

  !> For the thread that steps. `published` is false while readers hold every spare slot.
  !> Local; no wait; fails here: invalid_argument, invalid_state.
  subroutine snapshots_publish(snapshots, version, published, stat)
    class(lockstep_snapshots), intent(in) :: snapshots
    class(*), intent(in) :: version
    logical, intent(out) :: published
    integer, intent(out), optional :: stat
    logical(c_bool) :: flag
    integer(c_int64_t) :: value
    published = .false.
    if (not_integer(value, version, "version", stat)) return
    call check(c_snapshots_publish(snapshots%handle, value, flag), stat)
    published = flag
  end subroutine

  !> For any thread: copies the newest snapshot to `to`. `version` is -1 if there is none yet.
  !> Local; waits for the stream at most, if `to` is host memory;
  !> fails here: invalid_argument, invalid_state.
  subroutine snapshots_read(snapshots, to, version, stream, stat)
    class(lockstep_snapshots), intent(in) :: snapshots
    type(*), dimension(..), target :: to
    integer(c_int64_t), intent(out) :: version
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(lockstep_array) :: array
    character(complaint_length) :: complaint
    complaint = ""
    version = -1
    array = array_of(to)
    call require_usable(array, "the array for a snapshot", complaint)
    call require(bytes(array) >= c_snapshots_bytes(snapshots%handle), &
        "the array is smaller than a snapshot", complaint)
    if (refused(complaint, stat)) return
    call check(c_snapshots_read(snapshots%handle, array%address, or_default(stream), &
        version), stat)
  end subroutine
end module
