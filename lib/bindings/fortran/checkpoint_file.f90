!> Reads checkpoints with no team, no MPI and no GPU.
module lockstep_checkpoint_file_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_diagnostics_m, only: length_of
  implicit none
  private
  public :: lockstep_checkpoint_file, lockstep_array_info, lockstep_path
  public :: lockstep_encode_name, lockstep_list_checkpoints, array_list

  !> An array in a checkpoint file.
  type :: lockstep_array_info
    character(:), allocatable :: path  !< Within the file, such as "/parameters/velocity".
    integer :: type = -1
    integer(c_int64_t), allocatable :: shape(:)
  end type

  !> One path in a list.
  type :: lockstep_path
    character(:), allocatable :: path
  end type

  !> One checkpoint, open for reading.
  type :: lockstep_checkpoint_file
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure :: create => checkpoint_file_create
    procedure :: destroy => checkpoint_file_destroy
    procedure :: path => checkpoint_file_path
    procedure :: bytes => checkpoint_file_bytes
    procedure :: format_version => checkpoint_file_format_version
    procedure :: step => checkpoint_file_step
    procedure :: score => checkpoint_file_score
    procedure :: ranks => checkpoint_file_ranks
    procedure :: library_version => checkpoint_file_library_version
    procedure :: created => checkpoint_file_created
    procedure :: arrays => checkpoint_file_arrays
    procedure :: find => checkpoint_file_find
    procedure :: read => checkpoint_file_read
    procedure :: verify => checkpoint_file_verify
    procedure :: export => checkpoint_file_export
  end type

contains

  !> A name as it appears in a path. Local; no wait; no errors.
  function lockstep_encode_name(name, stat) result(text)
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_encode_name(to_c(name)))
    call check_last(stat)
  end function

  !> A folder's committed checkpoints, oldest first.
  !> Local; waits for the disk; fails here: io.
  function lockstep_list_checkpoints(folder, stat) result(list)
    character(*), intent(in) :: folder
    integer, intent(out), optional :: stat
    type(lockstep_path), allocatable :: list(:)
    type(c_ptr), pointer :: paths(:)
    integer :: count, i
    call c_f_pointer(c_list_checkpoints(to_c(folder)), paths, [huge(count)])
    count = 0
    if (.not. failed(stat)) then
      do while (c_associated(paths(count + 1)))
        count = count + 1
      end do
    end if
    allocate (list(count))
    do i = 1, count
      list(i)%path = from_c(paths(i))
    end do
  end function

  subroutine describe(record, info)
    type(c_array_info), intent(in) :: record
    type(lockstep_array_info), intent(out) :: info
    type(lockstep_array) :: array
    array = from_row_major(c_null_ptr, record%type, record%dimensions, record%shape)
    info%path = from_c(record%path)
    info%type = array%type
    info%shape = array%shape(:array%rank)
  end subroutine

  function array_list(first) result(list)
    type(c_ptr), intent(in) :: first
    type(lockstep_array_info), allocatable :: list(:)
    type(c_array_info), pointer :: record
    type(c_ptr) :: next
    integer :: i
    allocate (list(length_of(first)))
    next = first
    do i = 1, size(list)
      call c_f_pointer(next, record)
      call describe(record, list(i))
      next = record%next
    end do
  end function

  !> Opens a file, or the newest checkpoint of a folder.
  !> Local; waits for the disk; fails here: io, corrupt, unsupported.
  subroutine checkpoint_file_create(file, path, stat)
    class(lockstep_checkpoint_file), intent(out) :: file
    character(*), intent(in) :: path
    integer, intent(out), optional :: stat
    call check(c_checkpoint_file_create(to_c(path), file%handle), stat)
  end subroutine

  !> Closes the file. Local; no wait; no errors.
  subroutine checkpoint_file_destroy(file, stat)
    class(lockstep_checkpoint_file), intent(inout) :: file
    integer, intent(out), optional :: stat
    call check(c_checkpoint_file_destroy(file%handle), stat)
  end subroutine

  !> The path of the file that is open. Local; no wait; no errors.
  function checkpoint_file_path(file, stat) result(text)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_checkpoint_file_path(file%handle))
    call check_last(stat)
  end function

  !> The size of the file. Local; no wait; no errors.
  integer(c_int64_t) function checkpoint_file_bytes(file, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    checkpoint_file_bytes = c_checkpoint_file_bytes(file%handle)
    call check_last(stat)
  end function

  !> The version of the file's layout. Local; no wait; no errors.
  integer function checkpoint_file_format_version(file, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    checkpoint_file_format_version = c_checkpoint_file_format_version(file%handle)
    call check_last(stat)
  end function

  !> The step that it was saved at. Local; no wait; no errors.
  integer(c_int64_t) function checkpoint_file_step(file, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    checkpoint_file_step = c_checkpoint_file_step(file%handle)
    call check_last(stat)
  end function

  !> The score that it was saved with, or NaN if it has none. Local; no wait; no errors.
  real(c_double) function checkpoint_file_score(file, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    checkpoint_file_score = c_checkpoint_file_score(file%handle)
    call check_last(stat)
  end function

  !> The size of the team that saved it. Local; no wait; no errors.
  integer function checkpoint_file_ranks(file, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    checkpoint_file_ranks = c_checkpoint_file_ranks(file%handle)
    call check_last(stat)
  end function

  !> The release of Lockstep that saved it. Local; no wait; no errors.
  function checkpoint_file_library_version(file, stat) result(text)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_checkpoint_file_library_version(file%handle))
    call check_last(stat)
  end function

  !> When it was saved, in UTC, such as "2026-01-31T12:00:00Z". Local; no wait; no errors.
  function checkpoint_file_created(file, stat) result(text)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    character(:), allocatable :: text
    text = from_c(c_checkpoint_file_created(file%handle))
    call check_last(stat)
  end function

  !> Its arrays, in order of their paths. Local; no wait; no errors.
  function checkpoint_file_arrays(file, stat) result(list)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    type(lockstep_array_info), allocatable :: list(:)
    list = array_list(c_checkpoint_file_arrays(file%handle))
    call check_last(stat)
  end function

  !> Describes an array. The result's `path` is not allocated if there is no such array.
  !> Local; no wait; no errors.
  type(lockstep_array_info) function checkpoint_file_find(file, array_path, stat) result(info)
    class(lockstep_checkpoint_file), intent(in) :: file
    character(*), intent(in) :: array_path
    integer, intent(out), optional :: stat
    type(c_array_info), pointer :: record
    call c_f_pointer(c_checkpoint_file_find(file%handle, to_c(array_path)), record)
    call check_last(stat)
    if (associated(record)) call describe(record, info)
  end function

  !> Fills `data`, in host memory and of the stored type, from element `first` in array order.
  !> Local; waits for the disk; fails here: invalid_argument, io, corrupt.
  subroutine checkpoint_file_read(file, array_path, data, first, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    character(*), intent(in) :: array_path
    type(*), dimension(..), target :: data
    class(*), intent(in), optional :: first
    integer, intent(out), optional :: stat
    type(lockstep_array) :: array
    type(c_array_info), pointer :: record
    integer(c_int64_t) :: start
    character(complaint_length) :: complaint
    complaint = ""
    start = 1
    call take(start, first, "first", complaint)
    call require(start >= 1, "an array's elements are numbered from 1", complaint)
    array = array_of(data)
    call require_usable(array, "the array to read into", complaint)
    call c_f_pointer(c_checkpoint_file_find(file%handle, to_c(array_path)), record)
    if (associated(record)) call require(record%type == array%type, trim(array_path) // &
        " has type " // from_c(c_dtype_name(record%type)) // &
        "; read it into an array of that type", complaint)
    if (refused(complaint, stat)) return
    call check(c_checkpoint_file_read(file%handle, to_c(array_path), array%address, &
        start - 1, elements(array)), stat)
  end subroutine

  !> Checks every checksum, in bounded memory.
  !> Local; waits for the disk; fails here: io, corrupt.
  subroutine checkpoint_file_verify(file, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    integer, intent(out), optional :: stat
    call check(c_checkpoint_file_verify(file%handle), stat)
  end subroutine

  !> Writes one of its models as safetensors: the one that was tracked under `group`, or with `ema`
  !> its moving average. `type` is a constant such as `lockstep_export_bf16`.
  !> Local; waits for the disk; fails here: invalid_argument, mismatch, io, corrupt.
  subroutine checkpoint_file_export(file, path, type, shard_bytes, group, ema, stat)
    class(lockstep_checkpoint_file), intent(in) :: file
    character(*), intent(in) :: path
    integer, intent(in), optional :: type
    class(*), intent(in), optional :: shard_bytes
    character(*), intent(in), optional :: group
    logical, intent(in), optional :: ema
    integer, intent(out), optional :: stat
    type(c_export_options) :: options
    character(:), allocatable, target :: prefix
    character(complaint_length) :: complaint
    complaint = ""
    options = lockstep_fortran_export_defaults()
    if (present(type)) options%type = type
    call take(options%shard_bytes, shard_bytes, "shard_bytes", complaint)
    if (present(group)) then
      prefix = to_c(group)
      options%group = c_loc(prefix)
    end if
    if (present(ema)) options%ema = ema
    if (refused(complaint, stat)) return
    call check(c_checkpoint_file_export(file%handle, to_c(path), options), stat)
  end subroutine
end module
