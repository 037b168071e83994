!> Running means and variances over all ranks.
module lockstep_statistics_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  use lockstep_array_lists_m
  use lockstep_team_m
  implicit none
  private
  public :: lockstep_statistics

  !> It takes real arrays of the shape `(..., features, samples)`, in host or device memory. Its
  !> bits do not depend on the decomposition.
  type :: lockstep_statistics
    type(c_ptr) :: handle = c_null_ptr  !< That of the C API.
  contains
    procedure :: create => statistics_create
    procedure :: destroy => statistics_destroy
    procedure :: add => statistics_add
    procedure :: normalise => statistics_normalise
    procedure :: denormalise => statistics_denormalise
    procedure :: count => statistics_count
    procedure :: features => statistics_features
    procedure :: mean => statistics_mean
    procedure :: variance => statistics_variance
  end type

contains

  !> `stream` orders all of its work on device memory.
  !> Collective, between steps; waits for the ranks;
  !> fails on all: invalid_argument, mismatch, out_of_memory.
  subroutine statistics_create(statistics, team, features, stream, stat)
    class(lockstep_statistics), intent(out) :: statistics
    type(lockstep_team), intent(in) :: team
    class(*), intent(in) :: features
    integer(c_intptr_t), intent(in), optional :: stream
    integer, intent(out), optional :: stat
    integer(c_int64_t) :: count
    character(complaint_length) :: complaint
    complaint = ""
    call take(count, features, "features", complaint)
    if (refused_by_any(team, complaint, stat)) return
    call check(c_statistics_create(team%handle, count, or_default(stream), statistics%handle), stat)
  end subroutine

  !> Ends the statistics.
  !> Collective; waits for the ranks only if the team ends with it; fails on all: mismatch.
  subroutine statistics_destroy(statistics, stat)
    class(lockstep_statistics), intent(inout) :: statistics
    integer, intent(out), optional :: stat
    call check(c_statistics_destroy(statistics%handle), stat)
  end subroutine

  !> Leaves just one record, which the library refuses if there is a complaint.
  subroutine take_one(list, samples, complaint)
    type(array_list), intent(out), target :: list
    type(*), dimension(..), target :: samples
    character(*), intent(out) :: complaint
    complaint = ""
    call take_arrays(list, samples, "the array of samples", complaint)
    call require(size(list%records) == 1, "statistics take one array at a time", complaint)
    if (complaint /= "") list%records = [c_array_view(c_null_ptr, 0, -1, c_null_ptr)]
  end subroutine

  !> Takes in this rank's samples, and waits for the stream if they are on a GPU. A NaN or an
  !> infinity fails on every rank, and changes nothing.
  !> Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
  !> fails on all: invalid_argument.
  subroutine statistics_add(statistics, samples, stat)
    class(lockstep_statistics), intent(in) :: statistics
    type(*), dimension(..), target :: samples
    integer, intent(out), optional :: stat
    type(array_list), target :: list
    character(complaint_length) :: complaint
    call take_one(list, samples, complaint)
    call check_explained(c_statistics_add(statistics%handle, list%records(1)), complaint, stat)
  end subroutine

  !> Subtracts each feature's mean in place, and divides by its standard deviation unless that is 0.
  !> Local; no wait; fails here: invalid_argument, invalid_state.
  subroutine statistics_normalise(statistics, samples, stat)
    class(lockstep_statistics), intent(in) :: statistics
    type(*), dimension(..), target :: samples
    integer, intent(out), optional :: stat
    type(array_list), target :: list
    character(complaint_length) :: complaint
    call take_one(list, samples, complaint)
    call check_explained(c_statistics_normalise(statistics%handle, list%records(1)), complaint, &
        stat)
  end subroutine

  !> The reverse of `normalise`. Local; no wait; fails here: invalid_argument, invalid_state.
  subroutine statistics_denormalise(statistics, samples, stat)
    class(lockstep_statistics), intent(in) :: statistics
    type(*), dimension(..), target :: samples
    integer, intent(out), optional :: stat
    type(array_list), target :: list
    character(complaint_length) :: complaint
    call take_one(list, samples, complaint)
    call check_explained(c_statistics_denormalise(statistics%handle, list%records(1)), complaint, &
        stat)
  end subroutine

  !> The values of each feature that have been added since the start of the run.
  !> Local; no wait; no errors.
  integer(c_int64_t) function statistics_count(statistics, stat)
    class(lockstep_statistics), intent(in) :: statistics
    integer, intent(out), optional :: stat
    statistics_count = c_statistics_count(statistics%handle)
    call check_last(stat)
  end function

  !> The number of features.
  !> Local; no wait; no errors.
  integer(c_int64_t) function statistics_features(statistics, stat)
    class(lockstep_statistics), intent(in) :: statistics
    integer, intent(out), optional :: stat
    statistics_features = c_statistics_features(statistics%handle)
    call check_last(stat)
  end function

  function for_each_feature(statistics, address, stat) result(numbers)
    class(lockstep_statistics), intent(in) :: statistics
    type(c_ptr), intent(in) :: address
    integer, intent(out), optional :: stat
    real(c_double), allocatable :: numbers(:)
    real(c_double), pointer :: view(:)
    allocate (numbers(0))
    if (failed(stat)) return
    call c_f_pointer(address, view, [statistics%features(stat)])
    numbers = view
  end function

  !> The mean of each feature. Local; no wait; no errors.
  function statistics_mean(statistics, stat) result(mean)
    class(lockstep_statistics), intent(in) :: statistics
    integer, intent(out), optional :: stat
    real(c_double), allocatable :: mean(:)
    mean = for_each_feature(statistics, c_statistics_mean(statistics%handle), stat)
  end function

  !> The mean of each feature's squared deviations. Local; no wait; no errors.
  function statistics_variance(statistics, stat) result(variance)
    class(lockstep_statistics), intent(in) :: statistics
    integer, intent(out), optional :: stat
    real(c_double), allocatable :: variance(:)
    variance = for_each_feature(statistics, c_statistics_variance(statistics%handle), stat)
  end function
end module
