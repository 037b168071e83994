/* Exports a model to safetensors, for other frameworks. `lockstep_replica_load` reads that too. */
#ifndef LOCKSTEP_C_EXCHANGE_H
#define LOCKSTEP_C_EXCHANGE_H

#include <lockstep/c/checkpoint_file.h>
#include <lockstep/c/replica.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The type in which floating-point tensors are exported. Integers always keep theirs. */
typedef int lockstep_export_type;
enum {
  LOCKSTEP_EXPORT_UNCHANGED,
  LOCKSTEP_EXPORT_F16,
  LOCKSTEP_EXPORT_BF16,
  LOCKSTEP_EXPORT_F32,
  LOCKSTEP_EXPORT_F64
};

/** For `lockstep_replica_export` and `lockstep_checkpoint_file_export`. */
typedef struct lockstep_export_options {
  size_t size;               /**< Set by the function that makes the struct. */
  lockstep_export_type type; /**< Of floating-point tensors. */
  int64_t shard_bytes; /**< A larger model is written as shards with an index. 0 means one file. */
  const char* group;   /**< For a checkpoint: the prefix that the model was tracked under. */
  bool ema;            /**< For a checkpoint: the moving average, in place of the parameters. */
} lockstep_export_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_export_options lockstep_export_defaults(void) {
  const lockstep_export_options options = {sizeof options, LOCKSTEP_EXPORT_UNCHANGED, 0, NULL,
                                           false};
  return options;
}

/** Returns once rank 0 has written the parameters, tables and buffers. A `path` that does not
 *  end in ".safetensors" is a folder. An earlier export is replaced atomically.
 *  Collective, between steps; waits for the ranks, the stream and the disk;
 *  fails on all: invalid_argument, io. */
LOCKSTEP_API lockstep_status lockstep_replica_export(lockstep_replica* model, const char* path,
                                                     const lockstep_export_options* options);
/** The same for a model in a checkpoint. It needs no team and no MPI.
 *  Local; waits for the disk; fails here: invalid_argument, mismatch, io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_checkpoint_file_export(
    const lockstep_checkpoint_file* file, const char* path, const lockstep_export_options* options);

#ifdef __cplusplus
}
#endif

#endif
