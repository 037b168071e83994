/* Status codes, element types and versions. */
#ifndef LOCKSTEP_C_TYPES_H
#define LOCKSTEP_C_TYPES_H

#include <lockstep/export.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Enumerations cross the ABI as `int`, so that a wrong value is an error that can be reported. */

/** Success, or the kind of failure. */
typedef int lockstep_status;
enum {
  LOCKSTEP_OK,
  LOCKSTEP_ERROR_INVALID_ARGUMENT,
  LOCKSTEP_ERROR_INVALID_STATE,
  LOCKSTEP_ERROR_MISMATCH,
  LOCKSTEP_ERROR_LIMIT,
  LOCKSTEP_ERROR_OUT_OF_MEMORY,
  LOCKSTEP_ERROR_DEVICE,
  LOCKSTEP_ERROR_TRANSPORT,
  LOCKSTEP_ERROR_TIMEOUT,
  LOCKSTEP_ERROR_PEER_FAILED,
  LOCKSTEP_ERROR_IO,
  LOCKSTEP_ERROR_CORRUPT,
  LOCKSTEP_ERROR_UNSUPPORTED,
  LOCKSTEP_ERROR_NOT_FINITE,
  LOCKSTEP_ERROR_DRIFT,
  LOCKSTEP_ERROR_INTERNAL
};

/** The status of this thread's last call. Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_last_status(void);
/** The message of this thread's last failed call, or "". Valid until its next failed call.
 *  Local; no wait; no errors. */
LOCKSTEP_API const char* lockstep_last_message(void);
/** For wrappers in other languages: makes a failure of theirs this thread's last, and returns
 *  it.
 *  Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_raise(lockstep_status status, const char* message);

/** The type of an array's elements. */
typedef int lockstep_dtype;
enum {
  LOCKSTEP_F16,
  LOCKSTEP_BF16,
  LOCKSTEP_F32,
  LOCKSTEP_F64,
  LOCKSTEP_I8,
  LOCKSTEP_U8,
  LOCKSTEP_I16,
  LOCKSTEP_U16,
  LOCKSTEP_I32,
  LOCKSTEP_U32,
  LOCKSTEP_I64,
  LOCKSTEP_U64
};

/** Bytes in one element. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API int64_t lockstep_dtype_size(lockstep_dtype type);
/** A type's name, such as "f32". Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_dtype_name(lockstep_dtype type);

/** The same type as `cudaStream_t`. Null is the default stream. CPU teams ignore it. */
typedef struct CUstream_st* lockstep_stream;

/** A dense row-major array in host, device or managed memory. A call writes to it only where the
 * call says so. */
typedef struct lockstep_array_view {
  void* data;           /**< The first element. */
  lockstep_dtype type;  /**< Of the elements. */
  int dimensions;       /**< The length of `shape`. */
  const int64_t* shape; /**< Extents, slowest first. */
} lockstep_array_view;

/** A micro-batch. A sampler fills in every field; a caller without one sets the first three. */
typedef struct lockstep_grain {
  int64_t index;          /**< Its place among the grains of the global batch, from 0. */
  double weight;          /**< Usually its number of samples. */
  bool last;              /**< Whether it is this rank's last grain of the step. */
  uint64_t seed;          /**< For dropout and noise. */
  const int64_t* samples; /**< Indices into the data set, in host memory. */
  int64_t count;          /**< The length of `samples`. */
} lockstep_grain;

/** Versions as loaded at run time. Those of parts that were not built are "". */
typedef struct lockstep_version_info {
  const char *lockstep, *mpi, *cuda, *nccl, *hdf5; /**< Each library's version. */
} lockstep_version_info;

/** Needs neither `MPI_Init` nor a GPU. Valid until this thread calls it again.
 *  Local; no wait; no errors. */
LOCKSTEP_API const lockstep_version_info* lockstep_versions(void);

#ifdef __cplusplus
}
#endif

#endif
