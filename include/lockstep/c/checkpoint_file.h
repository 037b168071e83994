/* Reads checkpoints with no team, no MPI and no GPU. */
#ifndef LOCKSTEP_C_CHECKPOINT_FILE_H
#define LOCKSTEP_C_CHECKPOINT_FILE_H

#include <lockstep/c/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/** One checkpoint, open for reading. */
typedef struct lockstep_checkpoint_file lockstep_checkpoint_file;

/** An array in a checkpoint file. */
typedef struct lockstep_array_info {
  const struct lockstep_array_info* next; /**< The next record, or null. */
  const char* path;                       /**< Within the file, such as "/parameters/fc1.weight". */
  lockstep_dtype type;                    /**< Of the elements. */
  int dimensions;                         /**< The length of `shape`. */
  const int64_t* shape;                   /**< Extents, slowest first. */
} lockstep_array_info;

/** A name as it appears in a path. Valid until this thread calls it again.
 *  Local; no wait; no errors. */
LOCKSTEP_API const char* lockstep_encode_name(const char* name);
/** The paths of a folder's committed checkpoints, oldest first, and then a null pointer. Valid
 *  until this thread calls it again.
 *  Local; waits for the disk; fails here: io. */
LOCKSTEP_API const char* const* lockstep_list_checkpoints(const char* folder);

/** Opens a file, or the newest checkpoint of a folder, and checks all but its data. What the
 *  handle returns is valid as long as it is, and any number of threads may read from it.
 *  Local; waits for the disk; fails here: io, corrupt, unsupported. */
LOCKSTEP_API lockstep_status lockstep_checkpoint_file_create(const char* path,
                                                             lockstep_checkpoint_file** file);
/** Closes the file. Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_checkpoint_file_destroy(lockstep_checkpoint_file** file);

/** The path of the file that is open. Local; no wait; no errors. */
LOCKSTEP_API const char* lockstep_checkpoint_file_path(const lockstep_checkpoint_file* file);
/** The size of the file. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_checkpoint_file_bytes(const lockstep_checkpoint_file* file);
/** The version of the file's layout. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_checkpoint_file_format_version(const lockstep_checkpoint_file* file);
/** The step that it was saved at. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_checkpoint_file_step(const lockstep_checkpoint_file* file);
/** The score that it was saved with, or NaN if it has none. Local; no wait; no errors. */
LOCKSTEP_API double lockstep_checkpoint_file_score(const lockstep_checkpoint_file* file);
/** The size of the team that saved it. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_checkpoint_file_ranks(const lockstep_checkpoint_file* file);
/** The release of Lockstep that saved it. Local; no wait; no errors. */
LOCKSTEP_API const char* lockstep_checkpoint_file_library_version(
    const lockstep_checkpoint_file* file);
/** UTC, such as "2026-01-31T12:00:00Z". Local; no wait; no errors. */
LOCKSTEP_API const char* lockstep_checkpoint_file_created(const lockstep_checkpoint_file* file);

/** The first of its arrays, in order of their paths. Local; no wait; no errors. */
LOCKSTEP_API const lockstep_array_info* lockstep_checkpoint_file_arrays(
    const lockstep_checkpoint_file* file);
/** Null, without an error, if there is no such array. Local; no wait; no errors. */
LOCKSTEP_API const lockstep_array_info* lockstep_checkpoint_file_find(
    const lockstep_checkpoint_file* file, const char* array_path);
/** Reads `count` elements of the stored type, from element `first` in row-major order, into host
 *  memory, and checks their checksums.
 *  Local; waits for the disk; fails here: invalid_argument, io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_checkpoint_file_read(const lockstep_checkpoint_file* file,
                                                           const char* array_path, void* data,
                                                           int64_t first, int64_t count);
/** Checks every checksum, in bounded memory.
 *  Local; waits for the disk; fails here: io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_checkpoint_file_verify(const lockstep_checkpoint_file* file);

#ifdef __cplusplus
}
#endif

#endif
