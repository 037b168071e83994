!> The C API's replica.
module lockstep_replica_calls_m
  use, intrinsic :: iso_c_binding
  use lockstep_tensors_m, only: c_tensor
  implicit none

  type, bind(c) :: c_grain
    integer(c_int64_t) :: index
    real(c_double) :: weight
    logical(c_bool) :: last
    integer(c_int64_t) :: seed
    type(c_ptr) :: samples
    integer(c_int64_t) :: count
  end type

  type, bind(c) :: c_replica_options
    integer(c_size_t) :: size
    integer(c_intptr_t) :: stream
    integer(c_int) :: grain, result, compress
    logical(c_bool) :: error_feedback, reproducible, overlap
    integer(c_int64_t) :: bucket_bytes
    real(c_double) :: loss_scale
    integer(c_int64_t) :: loss_scale_interval, max_skipped, check_every
  end type

  type, bind(c) :: c_load_options
    integer(c_size_t) :: size
    logical(c_bool) :: strict
    type(c_ptr) :: group, strip_prefix
    logical(c_bool) :: skip_mismatched, allow_untied
  end type

  interface
    integer(c_int) function lockstep_replica_destroy(handle) bind(c)
      import
      type(c_ptr), intent(inout) :: handle
    end function
    integer(c_int) function lockstep_replica_size(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_replica_changed(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_replica_average_buffers(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_replica_check_identical(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_replica_finish(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    integer(c_int) function lockstep_replica_clear(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    logical(c_bool) function lockstep_replica_in_grain(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_replica_stream(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_replica_loss_slot(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_replica_loss_scale(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    type(c_ptr) function lockstep_replica_tensor(model, id) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
    end function
    type(c_ptr) function lockstep_replica_values(model, id) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
    end function
    type(c_ptr) function lockstep_replica_gradient(model, id) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
    end function
    integer(c_int) function lockstep_replica_find(handle, text) bind(c)
      import
      type(c_ptr), value :: handle
      character(kind=c_char), intent(in) :: text(*)
    end function
    integer(c_int) function lockstep_replica_replicate(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int), value :: number
    end function
    integer(c_int) function lockstep_replica_broadcast_buffers(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int), value :: number
    end function
    integer(c_int) function lockstep_replica_ready(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int), value :: number
    end function
    integer(c_int) function lockstep_replica_set_weight(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), value :: number
    end function
    integer(c_int) function lockstep_replica_add_loss(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), value :: number
    end function
    integer(c_int) function lockstep_replica_loss(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), intent(out) :: number
    end function
    integer(c_int) function lockstep_replica_weight(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), intent(out) :: number
    end function
    integer(c_int) function lockstep_replica_gradient_norm(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      real(c_double), intent(out) :: number
    end function
    integer(c_int) function lockstep_replica_idle(handle, flag) bind(c)
      import
      type(c_ptr), value :: handle
      logical(c_bool), intent(out) :: flag
    end function
    integer(c_int) function lockstep_replica_nonfinite_tensor(handle, number) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int), intent(out) :: number
    end function
    type(c_replica_options) function lockstep_fortran_replica_defaults() bind(c)
      import
    end function
    integer(c_int) function lockstep_replica_create(team, tensors, count, options, model) bind(c)
      import
      type(c_ptr), value :: team
      type(c_tensor), intent(in) :: tensors(*)
      integer(c_int), value :: count
      type(c_replica_options), intent(in) :: options
      type(c_ptr), intent(out) :: model
    end function
    integer(c_int) function lockstep_replica_load(model, path, options, missing) bind(c)
      import
      type(c_ptr), value :: model
      character(kind=c_char), intent(in) :: path(*)
      type(c_load_options), intent(in) :: options
      logical(c_bool), intent(out) :: missing(*)
    end function
    integer(c_int) function lockstep_replica_on_update(model, callback, context) bind(c)
      import
      type(c_ptr), value :: model, context
      type(c_funptr), value :: callback
    end function
    integer(c_int) function lockstep_replica_observe(model, observer, context) bind(c)
      import
      type(c_ptr), value :: model, context
      type(c_funptr), value :: observer
    end function
    integer(c_int) function lockstep_replica_reduce_method(handle) bind(c)
      import
      type(c_ptr), value :: handle
    end function
    logical(c_bool) function lockstep_replica_frozen(model, id) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
    end function
    integer(c_int) function lockstep_replica_freeze(model, id, frozen) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
      logical(c_bool), value :: frozen
    end function
    integer(c_int) function lockstep_replica_begin(model, grain) bind(c)
      import
      type(c_ptr), value :: model
      type(c_grain), intent(in) :: grain
    end function
    integer(c_int) function lockstep_replica_ready_on(model, id, stream) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
      integer(c_intptr_t), value :: stream
    end function
    integer(c_int) function lockstep_replica_add_rows(model, id, indices, values, count, &
        first_row) bind(c)
      import
      type(c_ptr), value :: model, indices, values
      integer(c_int), value :: id
      integer(c_int64_t), value :: count, first_row
    end function
    integer(c_int) function lockstep_replica_used(model, id, used) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
      logical(c_bool), intent(out) :: used
    end function
    integer(c_int) function lockstep_replica_skipped_steps(model, steps) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int64_t), intent(out) :: steps
    end function
    integer(c_int) function lockstep_replica_rows(model, id, indices, values, count) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: id
      type(c_ptr), intent(out) :: indices, values
      integer(c_int64_t), intent(out) :: count
    end function
  end interface
end module
