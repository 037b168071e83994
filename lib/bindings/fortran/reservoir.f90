!> A random selection of the samples that a running solver makes.
module lockstep_reservoir_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  use lockstep_arrays_m
  use lockstep_array_lists_m
  use lockstep_team_m
  use lockstep_grains_m
  implicit none
  private
  public :: lockstep_reservoir, lockstep_sample_field

  !> One of the arrays that make up a sample, such as its input or its target.
  type :: lockstep_sample_field
    character(1025) :: name
    integer :: type
    integer, allocatable :: shape(:)  !< Of one sample. Leave it out for a single number.
  end type

  !> Neither what it keeps nor its batches depend on the decomposition.
  type :: lockstep_reservoir
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure :: create => reservoir_create
    procedure :: destroy => reservoir_destroy
    procedure :: add => reservoir_add
    procedure :: next => reservoir_next
    procedure :: samples => reservoir_samples
    procedure :: size => reservoir_size
    procedure :: seen => reservoir_seen
    procedure :: batches => reservoir_batches
  end type

contains

  !> `capacity` and `batch` count the samples of all ranks together. With a `horizon`, it draws on
  !> about so many of the latest samples.
  !> Collective, between steps; waits for the ranks;
  !> fails on all: invalid_argument, mismatch, out_of_memory.
  subroutine reservoir_create(reservoir, team, fields, capacity, batch, grain, horizon, seed, &
      stream, stat)
    class(lockstep_reservoir), intent(out) :: reservoir
    type(lockstep_team), intent(in) :: team
    type(lockstep_sample_field), intent(in) :: fields(:)
    class(*), intent(in) :: capacity, batch
    class(*), intent(in), optional :: grain, horizon, seed
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    type(c_reservoir_options) :: options
    type(c_sample_field) :: records(size(fields))
    character(len(fields%name) + 1), target :: names(size(fields))
    integer(c_int64_t), target :: shapes(max_dimensions, size(fields))
    type(lockstep_array) :: sample
    character(complaint_length) :: complaint
    integer :: i
    complaint = ""
    do i = 1, size(fields)
      sample = lockstep_array(c_null_ptr, fields(i)%type, [integer ::])
      if (allocated(fields(i)%shape)) sample = lockstep_array(c_null_ptr, fields(i)%type, &
          fields(i)%shape)
      call require_usable(sample, 'the field "' // trim(fields(i)%name) // '"', complaint)
      names(i) = to_c(fields(i)%name)
      shapes(:, i) = row_major(sample)
      records(i) = c_sample_field(c_loc(names(i)), sample%type, sample%rank, c_loc(shapes(1, i)))
    end do
    options = c_reservoir_options(c_sizeof(options), 0, 0, 0, 0, 0, or_default(stream))
    call take(options%capacity, capacity, "capacity", complaint)
    call take(options%batch, batch, "batch", complaint)
    call take(options%grain, grain, "grain", complaint)
    call take(options%horizon, horizon, "horizon", complaint)
    call take(options%seed, seed, "seed", complaint)
    if (refused_by_any(team, complaint, stat)) return
    call check(c_reservoir_create(team%handle, records, size(records), options, &
        reservoir%handle), stat)
  end subroutine

  !> Ends the reservoir.
  !> Collective; waits for the ranks only if the team ends with it; fails on all: mismatch.
  subroutine reservoir_destroy(reservoir, stat)
    class(lockstep_reservoir), intent(inout) :: reservoir
    integer, intent(out), optional :: stat
    call check(c_reservoir_destroy(reservoir%handle), stat)
  end subroutine

  !> Offers this rank's samples: an array for each field, whose last axis counts them. `keys` gives
  !> each a distinct integer that is independent of the decomposition, such as its cell's global
  !> index. Without them, samples are taken in the order of the ranks.
  !> Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
  !> fails on all: invalid_argument.
  subroutine reservoir_add(reservoir, samples, keys, stat)
    class(lockstep_reservoir), intent(in) :: reservoir
    type(*), dimension(..), target :: samples
    class(*), intent(in), optional :: keys(:)
    integer, intent(out), optional :: stat
    type(array_list), target :: arrays
    integer(c_int64_t), allocatable, target :: wide_keys(:)
    type(c_ptr) :: first_key
    character(complaint_length) :: complaint
    complaint = ""
    call take_arrays(arrays, samples, "an array of samples", complaint)
    first_key = c_null_ptr
    if (present(keys) .and. size(arrays%records) > 0) then
      call require(size(keys) == arrays%shapes(1, 1), "there must be a key for each sample", &
          complaint)
      select type (keys)
      type is (integer(c_int32_t))
        wide_keys = keys
      type is (integer(c_int64_t))
        wide_keys = keys
      class default
        call require(.false., "`keys` must be integers of 32 or 64 bits", complaint)
      end select
      if (complaint == "" .and. size(keys) > 0) first_key = c_loc(wide_keys)
    end if
    call check_explained(c_reservoir_add(reservoir%handle, arrays%records, &
        merge(size(arrays%records), -1, complaint == ""), first_key), complaint, stat)
  end subroutine

  !> This rank's grains of the next batch: none, one or many.
  !> Collective, between steps; waits for the ranks; fails on all: mismatch.
  subroutine reservoir_next(reservoir, grains, stat)
    class(lockstep_reservoir), intent(in) :: reservoir
    type(lockstep_grain), allocatable, intent(out) :: grains(:)
    integer, intent(out), optional :: stat
    type(c_ptr) :: first
    integer(c_int64_t) :: count
    call check(c_reservoir_next(reservoir%handle, first, count), stat)
    call grains_from_c(first, count, grains)
  end subroutine

  !> One field of such a grain's samples, in host memory that the caller may change. It is valid
  !> until `next` is called again.
  !> Local; no wait; fails here: invalid_argument.
  type(lockstep_array) function reservoir_samples(reservoir, field, grain, stat) result(array)
    class(lockstep_reservoir), intent(in) :: reservoir
    integer, intent(in) :: field
    type(lockstep_grain), intent(in) :: grain
    integer, intent(out), optional :: stat
    type(c_ptr) :: address
    type(c_array_view), pointer :: record
    address = c_reservoir_samples(reservoir%handle, field - 1, grain_to_c(grain))
    if (failed(stat)) return
    call c_f_pointer(address, record)
    array = from_row_major(record%data, record%type, record%dimensions, record%shape)
  end function

  !> The samples that all ranks hold. Local; no wait; no errors.
  integer(c_int64_t) function reservoir_size(reservoir, stat)
    class(lockstep_reservoir), intent(in) :: reservoir
    integer, intent(out), optional :: stat
    reservoir_size = c_reservoir_size(reservoir%handle)
    call check_last(stat)
  end function

  !> The samples that all ranks have offered since the start of the run.
  !> Local; no wait; no errors.
  integer(c_int64_t) function reservoir_seen(reservoir, stat)
    class(lockstep_reservoir), intent(in) :: reservoir
    integer, intent(out), optional :: stat
    reservoir_seen = c_reservoir_seen(reservoir%handle)
    call check_last(stat)
  end function

  !> Batches drawn since the start of the run. Local; no wait; no errors.
  integer(c_int64_t) function reservoir_batches(reservoir, stat)
    class(lockstep_reservoir), intent(in) :: reservoir
    integer, intent(out), optional :: stat
    reservoir_batches = c_reservoir_batches(reservoir%handle)
    call check_last(stat)
  end function
end module
