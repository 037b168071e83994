/* A folder of HDF5 checkpoints. */
#ifndef LOCKSTEP_C_CHECKPOINTS_H
#define LOCKSTEP_C_CHECKPOINTS_H

#include <lockstep/c/checkpoint_file.h>
#include <lockstep/c/job.h>
#include <lockstep/c/lbfgs.h>
#include <lockstep/c/optimizer.h>
#include <lockstep/c/samples.h>

#ifdef __cplusplus
extern "C" {
#endif

/** A folder of checkpoints, and what is tracked for them. */
typedef struct lockstep_checkpoints lockstep_checkpoints;

/** For `lockstep_checkpoints_create`. */
typedef struct lockstep_checkpoint_options {
  size_t size;           /**< Set by the function that makes the struct. */
  int64_t keep;          /**< How many of the newest checkpoints stay. 0 keeps all. */
  int64_t staging_bytes; /**< Most host memory a rank uses for a snapshot. LOCKSTEP_STAGING */
  bool read_only;        /**< Restores only, and changes nothing in the folder. */
  /** Most GPU memory a rank keeps for a snapshot. If negative, LOCKSTEP_GPU_STAGING or 4 GiB. */
  int64_t gpu_staging_bytes;
  /** The first checkpoint at or past each multiple of so many steps is never pruned. 0 keeps none.
   */
  int64_t keep_every;
  double interval; /**< The seconds from one save until `_due` asks for the next. */
  bool fresh;      /**< Sets aside the checkpoints that the folder holds. */
} lockstep_checkpoint_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_checkpoint_options lockstep_checkpoint_defaults(void) {
  const lockstep_checkpoint_options options = {sizeof options, 3, 0, false, -1, 0, 0, false};
  return options;
}

/** Where a rank's block lies in a global array. Each pointer is to an element for each axis. */
typedef struct lockstep_subdomain {
  size_t size;           /**< sizeof(lockstep_subdomain) */
  const int64_t* global; /**< The shape of the whole array, without halos. */
  const int64_t* first;  /**< The global index of the block's first interior element. */
  const int64_t* halo;   /**< The elements on both sides of the interior. Null for none. */
  const int64_t* count;  /**< The size of the interior. Null for all between the halos. */
} lockstep_subdomain;

/** Creates the folder if need be.
 *  Collective, between steps; waits for the ranks and the disk;
 *  fails on all: invalid_argument, mismatch, io. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_create(lockstep_team* team, const char* folder,
                                                         const lockstep_checkpoint_options* options,
                                                         lockstep_checkpoints** checkpoints);
/** Commits the save in flight, and returns its failure. The handle is gone either way.
 *  Collective; waits for the ranks and the disk; fails on all: io. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_destroy(lockstep_checkpoints** checkpoints);

/* Every rank tracks the same things, which must outlive the handle. `prefix` is null, or names a
 * sub-group that keeps two models apart. */

/** Saves and restores a replica. Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_replica(lockstep_checkpoints* checkpoints,
                                                                const char* prefix,
                                                                lockstep_replica* model);
/** Saves and restores an optimizer. Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_optimizer(lockstep_checkpoints* checkpoints,
                                                                  const char* prefix,
                                                                  lockstep_optimizer* optimizer);
/** Saves and restores the state of L-BFGS.
 *  Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_lbfgs(lockstep_checkpoints* checkpoints,
                                                              const char* prefix,
                                                              lockstep_lbfgs* lbfgs);
/** Saves and restores a sampler. Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_sampler(lockstep_checkpoints* checkpoints,
                                                                const char* prefix,
                                                                lockstep_sampler* sampler);
/** Saves and restores a reservoir. Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_reservoir(lockstep_checkpoints* checkpoints,
                                                                  const char* prefix,
                                                                  lockstep_reservoir* reservoir);
/** Saves and restores statistics. Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_statistics(
    lockstep_checkpoints* checkpoints, const char* prefix, lockstep_statistics* statistics);
/** An array that is the same on every rank, in host, device or managed memory. A single value
 *  has no dimensions.
 *  Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_array(lockstep_checkpoints* checkpoints,
                                                              const char* name, void* data,
                                                              lockstep_dtype type, int dimensions,
                                                              const int64_t* shape,
                                                              lockstep_stream stream);
/** An array of one shape whose contents differ from rank to rank.
 *  Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_rank_array(
    lockstep_checkpoints* checkpoints, const char* name, void* data, lockstep_dtype type,
    int dimensions, const int64_t* shape, lockstep_stream stream);
/** This rank's block of a global array. `shape` is that of the memory, with its halos. The
 *  blocks may be uneven or empty, and must cover the array exactly once.
 *  Collective, between steps; waits for the ranks;
 *  fails on all: invalid_argument, mismatch, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_distributed(
    lockstep_checkpoints* checkpoints, const char* name, void* data, lockstep_dtype type,
    int dimensions, const int64_t* shape, const lockstep_subdomain* subdomain,
    lockstep_stream stream);
/** Rows whose number differs by rank and changes. `shape[0]` is the number that the memory has
 *  room for, and `*count` the number in use, which `_save` reads and `_restore` sets.
 *  Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_track_rows(lockstep_checkpoints* checkpoints,
                                                             const char* name, void* data,
                                                             lockstep_dtype type, int dimensions,
                                                             const int64_t* shape, int64_t* count,
                                                             lockstep_stream stream);
/** Keeps a copy of `length` bytes that differ from rank to rank, which is saved and restored. A
 *  later call with the same name replaces the copy.
 *  Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_set_rank_bytes(lockstep_checkpoints* checkpoints,
                                                                 const char* name,
                                                                 const char* bytes, int64_t length);
/** That copy and its length, valid until it is next set or restored.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_checkpoints_rank_bytes(const lockstep_checkpoints* checkpoints,
                                                         const char* name, int64_t* length);
/** Keeps a copy of `text`, the same on every rank, which is saved and restored. A later call
 *  with the same name replaces the copy.
 *  Local; no wait; fails here: invalid_argument, limit. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_set_text(lockstep_checkpoints* checkpoints,
                                                           const char* name, const char* text);
/** That copy, valid until it is next set or restored.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_checkpoints_text(const lockstep_checkpoints* checkpoints,
                                                   const char* name);
/** Forgets the caller's arrays, text and bytes of this name, so that it can be tracked again.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_untrack(lockstep_checkpoints* checkpoints,
                                                          const char* name);

/** The first array of the checkpoint that `_restore` would try first; null if there is none.
 *  Valid until the next call.
 *  Collective, between steps; waits for the ranks and the disk; fails on all: io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_peek(lockstep_checkpoints* checkpoints,
                                                       const lockstep_array_info** first);
/** The number of rows that this rank would get from that checkpoint, for rows tracked under
 *  `name`. It is 0 if there are none.
 *  Collective, between steps; waits for the ranks and the disk;
 *  fails on all: invalid_argument, io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_peek_rows(lockstep_checkpoints* checkpoints,
                                                            const char* name, int64_t* count);
/** Restores the newest good checkpoint. `restored`, which may be null, is false only if there is
 *  none.
 *  Collective, between steps; waits for the ranks, the stream and the disk;
 *  fails on all: invalid_state, mismatch, io, corrupt, unsupported. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_restore(lockstep_checkpoints* checkpoints,
                                                          bool* restored);
/** Restores `step`, and moves the later checkpoints to a sub-folder "set-aside-N".
 *  Collective, between steps; waits for the ranks, the stream and the disk;
 *  fails on all: invalid_argument, invalid_state, mismatch, io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_rewind(lockstep_checkpoints* checkpoints,
                                                         int64_t step);
/** Takes a snapshot and writes it in the background.
 *  Collective, between steps;
 *  waits for the ranks, the stream, and the disk if staging is full or a save is in flight;
 *  fails on all: invalid_argument, invalid_state, mismatch, io, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_save(lockstep_checkpoints* checkpoints,
                                                       int64_t step);
/** The same with a score, of which rank 0's counts. The checkpoint with the lowest finite score
 *  so far is also kept in the sub-folder "best".
 *  Collective, between steps;
 *  waits for the ranks, the stream, and the disk if staging is full or a save is in flight;
 *  fails on all: invalid_argument, invalid_state, mismatch, io, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_save_scored(lockstep_checkpoints* checkpoints,
                                                              int64_t step, double score);
/** Whether the option `interval` has passed since the last save or restore.
 *  Collective, between steps; waits for the ranks; fails on all: invalid_state. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_due(lockstep_checkpoints* checkpoints, bool* due);
/** Has `callback(step, context)` called once for each committed save, from the end of a step or
 *  a call on this handle. It must make no collective call. Null removes it.
 *  Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_on_commit(lockstep_checkpoints* checkpoints,
                                                            void (*callback)(int64_t, void*),
                                                            void* context);
/** Returns once the save in flight is committed.
 *  Collective, between steps; waits for the ranks and the disk; fails on all: io. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_wait(lockstep_checkpoints* checkpoints);
/** Advances the save in flight, and never waits. `done`, which may be null, is true once the
 *  save is over; if it failed, the next `_wait` or `_save` says so.
 *  Local; no wait; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_checkpoints_poll(lockstep_checkpoints* checkpoints,
                                                       bool* done);
/** The step last restored or saved, or -1. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_checkpoints_step(const lockstep_checkpoints* checkpoints);
/** The size of the team that saved the checkpoint last restored, or 0.
 *  Local; no wait; no errors. */
LOCKSTEP_API int lockstep_checkpoints_restored_ranks(const lockstep_checkpoints* checkpoints);

/** Verifies the checkpoint of `step`, and sets the later ones aside. It needs no team.
 *  Local; waits for the disk; fails here: invalid_argument, io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_rewind_folder(const char* folder, int64_t step);

/** For `lockstep_replica_load`. */
typedef struct lockstep_load_options {
  size_t size;              /**< Set by the function that makes the struct. */
  bool strict;              /**< Whether a tensor missing from the file is an error. */
  const char* group;        /**< Where in the file to look, such as a tracking prefix. */
  const char* strip_prefix; /**< Is removed from the file's names, as "module." is by default. */
  bool skip_mismatched;     /**< Leaves out tensors of another shape, such as a new head. */
  bool allow_untied;        /**< Loads a tied tensor from a file in which its uses differ. */
} lockstep_load_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_load_options lockstep_load_defaults(void) {
  const lockstep_load_options options = {sizeof options, true, NULL, NULL, false, false};
  return options;
}

/** Loads parameters, tables and buffers by name from a checkpoint, any plain HDF5 file or
 *  safetensors. `missing` is null, or takes a flag for each tensor: whether it was left out.
 *  Collective, between steps; waits for the ranks, the stream and the disk;
 *  fails on all: invalid_argument, invalid_state, mismatch, io, corrupt. */
LOCKSTEP_API lockstep_status lockstep_replica_load(lockstep_replica* model, const char* path,
                                                   const lockstep_load_options* options,
                                                   bool* missing);

#ifdef __cplusplus
}
#endif

#endif
