/* What Fortran cannot do for itself: read an array descriptor, convert a communicator, and call the
 * C API's inline functions. */
#include <ISO_Fortran_binding.h>
#include <lockstep/lockstep.h>

#include <string.h>

enum { max_dimensions = 16 };
enum { USABLE, NOT_CONTIGUOUS, NOT_NUMERIC, BARE_POINTER, NO_SIZE, NOT_ALLOCATED };

/* The layout of lockstep_array, in arrays.f90. */
typedef struct {
  int64_t mark;
  void* address;
  int type, rank, flaw;
  int64_t shape[max_dimensions];
} array;

/* Tells a lockstep_array from another derived type of its size. */
static const int64_t array_mark = 0x4c6f636b73746570;

/* Negative for a type that the library does not have. */
static lockstep_dtype element_type(CFI_type_t type) {
  if (type == CFI_type_float || type == CFI_type_float_Complex) return LOCKSTEP_F32;
  if (type == CFI_type_double || type == CFI_type_double_Complex) return LOCKSTEP_F64;
  if (type == CFI_type_int8_t) return LOCKSTEP_I8;
  if (type == CFI_type_int16_t) return LOCKSTEP_I16;
  if (type == CFI_type_int32_t) return LOCKSTEP_I32;
  if (type == CFI_type_int64_t) return LOCKSTEP_I64;
  return type == CFI_type_Bool ? LOCKSTEP_U8 : -1;
}

static int flaw_of(const CFI_cdesc_t* data, lockstep_dtype type) {
  if (data->type == CFI_type_cptr) return BARE_POINTER;
  if (type < 0) return NOT_NUMERIC;
  if (data->attribute == CFI_attribute_pointer && data->base_addr == NULL) return NOT_ALLOCATED;
  CFI_index_t stride = (CFI_index_t)data->elem_len;
  bool has_gaps = false;
  for (int i = 0; i < data->rank; ++i) {
    const CFI_dim_t* dimension = &data->dim[i];
    if (dimension->extent == 0) return USABLE;
    if (data->base_addr == NULL) break;
    if (dimension->extent < 0) return NO_SIZE;
    has_gaps = has_gaps || (dimension->extent > 1 && dimension->sm != stride);
    stride *= dimension->extent;
  }
  if (data->base_addr == NULL) return NOT_ALLOCATED;
  return has_gaps ? NOT_CONTIGUOUS : USABLE;
}

static bool holds_arrays(const CFI_cdesc_t* data, int rank) {
  return data->type == CFI_type_struct && data->rank == rank && data->elem_len == sizeof(array) &&
         data->base_addr != NULL && (rank == 0 || data->dim[0].extent > 0) &&
         memcmp(data->base_addr, &array_mark, sizeof array_mark) == 0;
}

/* Never reads an array's elements, which may be on a GPU. */
static array describe_as(const CFI_cdesc_t* data, lockstep_dtype type) {
  array result = {array_mark, data->base_addr, type, 0, flaw_of(data, type), {0}};
  if (holds_arrays(data, 0)) {
    memcpy(&result, data->base_addr, sizeof result);
  } else if (result.flaw == USABLE) {
    if ((int64_t)data->elem_len > lockstep_dtype_size(result.type)) result.shape[result.rank++] = 2;
    for (int i = 0; i < data->rank; ++i) result.shape[result.rank++] = data->dim[i].extent;
  }
  return result;
}

array lockstep_fortran_describe(const CFI_cdesc_t* data) {
  return describe_as(data, element_type(data->type));
}

int lockstep_fortran_list_length(const CFI_cdesc_t* data) {
  return holds_arrays(data, 1) ? (int)data->dim[0].extent : -1;
}

array lockstep_fortran_list_item(const CFI_cdesc_t* data, int index) {
  array result;
  memcpy(&result, (const char*)data->base_addr + (index * data->dim[0].sm), sizeof result);
  return result;
}

/* C has no name for most kinds of logical, so they count as integers of their width. */
array lockstep_fortran_describe_logical(const CFI_cdesc_t* data) {
  if (data->elem_len == sizeof(int16_t)) return describe_as(data, LOCKSTEP_I16);
  return describe_as(data, data->elem_len == sizeof(int64_t) ? LOCKSTEP_I64 : LOCKSTEP_I32);
}

/* Fortran needs a function of its own for each type that it passes as a pointer. */
#define DESCRIBE_TARGET(type)                                     \
  array lockstep_fortran_target_##type(const CFI_cdesc_t* data) { \
    return lockstep_fortran_describe(data);                       \
  }
DESCRIBE_TARGET(f32)
DESCRIBE_TARGET(f64)
DESCRIBE_TARGET(c32)
DESCRIBE_TARGET(c64)
DESCRIBE_TARGET(i8)
DESCRIBE_TARGET(i16)
DESCRIBE_TARGET(i32)
DESCRIBE_TARGET(i64)
DESCRIBE_TARGET(bool)

/* Leaves it to the library to explain a bad handle, or that MPI is not running. */
static MPI_Comm communicator(MPI_Fint handle) {
  int started = 0, finished = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finished);
  return started && !finished ? MPI_Comm_f2c(handle) : MPI_COMM_NULL;
}

/* An absent argument arrives as a null pointer. */
lockstep_status lockstep_fortran_team_create(int comm, const int* parent, const int* device,
                                             const int* gpu, const int* transport,
                                             const bool* abort_when_stuck, double timeout,
                                             const char* trace, lockstep_team** team) {
  lockstep_team_options options = lockstep_team_defaults();
  if (parent) options.parent = communicator(*parent);
  if (device) options.device = *device;
  if (gpu) options.gpu = *gpu;
  if (transport) options.transport = *transport;
  if (abort_when_stuck) options.abort_when_stuck = *abort_when_stuck;
  options.timeout = timeout;
  options.trace = trace;
  return lockstep_team_create(communicator(comm), &options, team);
}

lockstep_replica_options lockstep_fortran_replica_defaults(void) {
  return lockstep_replica_defaults();
}

lockstep_export_options lockstep_fortran_export_defaults(void) {
  return lockstep_export_defaults();
}

lockstep_stop_options lockstep_fortran_stop_defaults(void) { return lockstep_stop_defaults(); }

lockstep_checkpoint_options lockstep_fortran_checkpoint_defaults(void) {
  return lockstep_checkpoint_defaults();
}

lockstep_plateau_options lockstep_fortran_plateau_defaults(void) {
  return lockstep_plateau_defaults();
}

lockstep_lbfgs_options lockstep_fortran_lbfgs_defaults(void) { return lockstep_lbfgs_defaults(); }

lockstep_schedule lockstep_fortran_schedule_defaults(lockstep_schedule_kind kind) {
  lockstep_schedule schedule =
      kind == LOCKSTEP_SCHEDULE_STEP_DECAY ? lockstep_step_decay(0, 0) : lockstep_constant(0);
  schedule.kind = kind;
  return schedule;
}

lockstep_group lockstep_fortran_group_defaults(lockstep_rule rule, double lr) {
  if (rule == LOCKSTEP_RULE_CUSTOM) return lockstep_custom_rule(lr, NULL, NULL);
  if (rule == LOCKSTEP_RULE_ADAM) return lockstep_adam(lr);
  if (rule == LOCKSTEP_RULE_ADAMW) return lockstep_adamw(lr);
  return rule == LOCKSTEP_RULE_ADAGRAD ? lockstep_adagrad(lr) : lockstep_sgd(lr);
}
