!> What the library and a team can tell about themselves.
module lockstep_diagnostics_m
  use, intrinsic :: iso_c_binding
  use lockstep_calls_m
  implicit none
  private
  public :: lockstep_version_info, lockstep_gpu_info, lockstep_memory_use, lockstep_counters
  public :: lockstep_versions, gpu_list, memory_list, length_of

  !> Versions as loaded at run time. Those of parts that were not built are "".
  type :: lockstep_version_info
    character(:), allocatable :: lockstep, mpi, cuda, nccl, hdf5
  end type

  !> A GPU that this process can see.
  type :: lockstep_gpu_info
    integer :: index  !< As CUDA counts, from 0.
    character(:), allocatable :: name, uuid, pci_bus_id
    integer(c_int64_t) :: total_bytes
    logical :: has_context  !< Whether this process has opened it.
  end type

  !> Memory that the library holds on this rank for one purpose.
  type :: lockstep_memory_use
    character(:), allocatable :: purpose
    integer(c_int64_t) :: device_bytes, host_bytes
  end type

  !> Totals on this rank since the team was made.
  type, bind(c) :: lockstep_counters
    integer(c_int64_t) :: steps = 0, buckets = 0, early_buckets = 0, reduced_bytes = 0
    real(c_double) :: exposed_seconds = 0, compute_seconds = 0
  end type

contains

  !> The versions of Lockstep and of the libraries that it has loaded. Local; no wait; no errors.
  type(lockstep_version_info) function lockstep_versions(stat) result(versions)
    integer, intent(out), optional :: stat
    type(c_version_info), pointer :: record
    call c_f_pointer(c_versions(), record)
    if (failed(stat)) return
    versions%lockstep = from_c(record%lockstep)
    versions%mpi = from_c(record%mpi)
    versions%cuda = from_c(record%cuda)
    versions%nccl = from_c(record%nccl)
    versions%hdf5 = from_c(record%hdf5)
  end function

  !> Of a list of the C API's, whose records start with the address of the next.
  integer function length_of(first)
    type(c_ptr), intent(in) :: first
    type(c_ptr) :: record
    type(c_ptr), pointer :: next
    length_of = 0
    record = first
    do while (c_associated(record))
      length_of = length_of + 1
      call c_f_pointer(record, next)
      record = next
    end do
  end function

  function gpu_list(first) result(list)
    type(c_ptr), intent(in) :: first
    type(lockstep_gpu_info), allocatable :: list(:)
    type(c_gpu_info), pointer :: record
    type(c_ptr) :: next
    integer :: i
    allocate (list(length_of(first)))
    next = first
    do i = 1, size(list)
      call c_f_pointer(next, record)
      list(i)%index = record%index
      list(i)%name = from_c(record%name)
      list(i)%uuid = from_c(record%uuid)
      list(i)%pci_bus_id = from_c(record%pci_bus_id)
      list(i)%total_bytes = record%total_bytes
      list(i)%has_context = record%has_context
      next = record%next
    end do
  end function

  function memory_list(first) result(list)
    type(c_ptr), intent(in) :: first
    type(lockstep_memory_use), allocatable :: list(:)
    type(c_memory_use), pointer :: record
    type(c_ptr) :: next
    integer :: i
    allocate (list(length_of(first)))
    next = first
    do i = 1, size(list)
      call c_f_pointer(next, record)
      list(i)%purpose = from_c(record%purpose)
      list(i)%device_bytes = record%device_bytes
      list(i)%host_bytes = record%host_bytes
      next = record%next
    end do
  end function
end module
