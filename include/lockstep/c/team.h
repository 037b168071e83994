/* The ranks that train together, and collectives on the caller's buffers. */
#ifndef LOCKSTEP_C_TEAM_H
#define LOCKSTEP_C_TEAM_H

#include <mpi.h>

#include <lockstep/c/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The ranks that train together, each bound to its device. */
typedef struct lockstep_team lockstep_team;

/** Where a team trains. */
typedef int lockstep_device;
enum { LOCKSTEP_DEVICE_AUTO, LOCKSTEP_DEVICE_CPU, LOCKSTEP_DEVICE_CUDA };

/** What carries a team's collectives. */
typedef int lockstep_transport;
enum {
  LOCKSTEP_TRANSPORT_AUTO,
  LOCKSTEP_TRANSPORT_NCCL,
  LOCKSTEP_TRANSPORT_MPI,
  LOCKSTEP_TRANSPORT_SHM,
  LOCKSTEP_TRANSPORT_NONE /**< What a team of one rank reports; it cannot be asked for. */
};

/** How a collective combines the ranks' elements. */
typedef int lockstep_op;
enum { LOCKSTEP_OP_SUM, LOCKSTEP_OP_MIN, LOCKSTEP_OP_MAX };

/** A kind of device's name, such as "cuda". Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_device_name(lockstep_device device);
/** A transport's name, such as "nccl". Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_transport_name(lockstep_transport transport);

/** An option left at its default is read from the variable named beside it. */
typedef struct lockstep_team_options {
  size_t size;                  /**< Set by the function that makes the struct. */
  lockstep_device device;       /**< LOCKSTEP_DEVICE; a GPU if there is one. */
  int gpu;                      /**< This rank's CUDA device, if not -1. */
  lockstep_transport transport; /**< LOCKSTEP_TRANSPORT */
  bool abort_when_stuck;        /**< LOCKSTEP_ABORT */
  double timeout;               /**< Seconds that any wait may last. LOCKSTEP_TIMEOUT, or 600. */
  const char* trace;            /**< A Chrome trace to write when the team ends. LOCKSTEP_TRACE */
  MPI_Comm parent;              /**< What the team's communicator was split from. */
} lockstep_team_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_team_options lockstep_team_defaults(void) {
  const lockstep_team_options options = {
      sizeof options, LOCKSTEP_DEVICE_AUTO, -1, LOCKSTEP_TRANSPORT_AUTO, true, 0,
      NULL,           MPI_COMM_NULL};
  return options;
}

/** Duplicates `comm`, and leaves the bound GPU current on the calling thread.
 *  Collective; waits for the ranks;
 *  fails on all: invalid_argument, device, transport, unsupported. */
LOCKSTEP_API lockstep_status lockstep_team_create(MPI_Comm comm,
                                                  const lockstep_team_options* options,
                                                  lockstep_team** team);
/** `MPI_Finalize` may come first.
 *  Collective; waits for the ranks, and the disk if there is a trace; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_team_destroy(lockstep_team** team);
/** Gives up on this rank alone: the others get LOCKSTEP_ERROR_PEER_FAILED and `reason` from
 *  their current or next collective. After it, no `_destroy` on this team waits for another
 *  rank.
 *  Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_team_fail(lockstep_team* team, const char* reason);

/** This rank's number, from 0. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_team_rank(const lockstep_team* team);
/** The number of ranks. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_team_size(const lockstep_team* team);
/** This rank's place among the team's ranks on its node. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_team_local_rank(const lockstep_team* team);
/** The number of the team's ranks on this node. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_team_local_size(const lockstep_team* team);
/** The number of nodes that the team spans. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_team_nodes(const lockstep_team* team);
/** The name of this rank's node. Local; no wait; no errors. */
LOCKSTEP_API const char* lockstep_team_host(const lockstep_team* team);
/** Whether this rank trains on the CPU or on a GPU. Local; no wait; no errors. */
LOCKSTEP_API lockstep_device lockstep_team_device(const lockstep_team* team);
/** The bound CUDA device, or -1 on the CPU. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_team_gpu(const lockstep_team* team);
/** How many threads this rank's passes over its replicas use. On a GPU it is 1.
 *  Local; no wait; no errors. */
LOCKSTEP_API int lockstep_team_threads(const lockstep_team* team);
/** What moves the memory of the team's device. Local; no wait; no errors. */
LOCKSTEP_API lockstep_transport lockstep_team_transport(const lockstep_team* team);

/* Collectives work in place, on host, device or managed memory. On host memory they return when
 * done. On the GPU they are ordered on `stream`, and may return sooner. */

/** Copies the root's array to every rank.
 *  Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_team_broadcast(lockstep_team* team, void* data, int64_t count,
                                                     lockstep_dtype type, int root,
                                                     lockstep_stream stream);
/** Reduces an array over the ranks, in place. Every rank gets the same bits.
 *  Collective; waits for the ranks, unless NCCL queues it;
 *  fails on all: invalid_argument, unsupported. */
LOCKSTEP_API lockstep_status lockstep_team_allreduce(lockstep_team* team, void* data, int64_t count,
                                                     lockstep_dtype type, lockstep_op op,
                                                     lockstep_stream stream);
/** `all` takes `count` elements from each rank; `mine` may be this rank's part of it.
 *  Collective;
 *  waits for the ranks, unless NCCL queues it, and the stream if only one array is on a GPU;
 *  fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_team_allgather(lockstep_team* team, const void* mine,
                                                     void* all, int64_t count, lockstep_dtype type,
                                                     lockstep_stream stream);
/** `data` holds a part for each rank, back to back, and rank `r`'s has `counts[r]` elements.
 *  Each part is reduced over the ranks into its own rank's copy; the rest is unchanged.
 *  Collective; waits for the ranks, unless NCCL queues it;
 *  fails on all: invalid_argument, unsupported. */
LOCKSTEP_API lockstep_status lockstep_team_reduce_scatter(lockstep_team* team, void* data,
                                                          const int64_t* counts,
                                                          lockstep_dtype type, lockstep_op op,
                                                          lockstep_stream stream);
/** With `data` cut likewise, every rank gets each part from its own rank.
 *  Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_team_allgatherv(lockstep_team* team, void* data,
                                                      const int64_t* counts, lockstep_dtype type,
                                                      lockstep_stream stream);
/** Sends `send_counts[r]` elements to each rank `r`, and receives `receive_counts[r]` from it.
 *  The parts lie back to back, and the two arrays must not overlap.
 *  Collective; waits for the ranks; fails on all: invalid_argument, mismatch. */
LOCKSTEP_API lockstep_status lockstep_team_alltoall(lockstep_team* team, const void* sent,
                                                    const int64_t* send_counts, void* received,
                                                    const int64_t* receive_counts,
                                                    lockstep_dtype type, lockstep_stream stream);
/** A sum of f32 or f64 arrays whose bits do not depend on which rank holds which. This rank has
 *  the `terms` arrays numbered from `first`, back to back, each `count` long.
 *  Collective; waits for the ranks, and the stream unless NCCL queues it;
 *  fails on all: invalid_argument, mismatch. */
LOCKSTEP_API lockstep_status lockstep_team_ordered_sum(lockstep_team* team, const void* data,
                                                       int64_t first, int64_t terms, void* sum,
                                                       int64_t count, lockstep_dtype type,
                                                       lockstep_stream stream);
/** The weighted mean of the ranks' values, on the host. It is NaN if every weight is 0.
 *  Collective; waits for the ranks; fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_team_mean(lockstep_team* team, double value, double weight,
                                                double* mean);
/** Returns once every rank has called it.
 *  Collective; waits for the ranks; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_team_barrier(lockstep_team* team);

/** Waits until this rank's collectives are done and checked. Call it before CUDA-aware MPI.
 *  Local; waits for the ranks to complete this rank's collectives;
 *  fails here: mismatch, timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_team_wait(lockstep_team* team);
/** Copies between any two kinds of memory, in order on `stream`, and waits for the copy.
 *  Local; waits for the stream; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_team_copy(lockstep_team* team, void* to, const void* from,
                                                int64_t bytes, lockstep_stream stream);

/** Extends the deadline until the matching `_end_patience`. Pairs may nest.
 *  Collective, between steps; waits for the ranks; fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_team_begin_patience(lockstep_team* team, double seconds);
/** Waits for every rank, under the longer deadline.
 *  Collective, between steps; waits for the ranks and the stream; fails on all: mismatch;
 *  fails here: invalid_state. */
LOCKSTEP_API lockstep_status lockstep_team_end_patience(lockstep_team* team);

/* Diagnostics. What a function returns is valid until it is called on that team again. */

/** A GPU that this process can see. */
typedef struct lockstep_gpu_info {
  const struct lockstep_gpu_info* next; /**< The next record, or null. */
  int index;                            /**< As `cudaSetDevice` counts. */
  const char *name, *uuid, *pci_bus_id; /**< What identifies it. */
  int64_t total_bytes;                  /**< Its memory. */
  bool has_context;                     /**< Whether this process has opened it. */
} lockstep_gpu_info;

/** Memory that the library holds on this rank for one purpose. */
typedef struct lockstep_memory_use {
  const struct lockstep_memory_use* next; /**< The next record, or null. */
  const char* purpose; /**< Such as "values", "gradients", "optimizer state" or "transport". */
  int64_t device_bytes, host_bytes; /**< On the GPU, and on the host. */
} lockstep_memory_use;

/** Totals on this rank since the team was made. */
typedef struct lockstep_counters {
  int64_t steps, buckets, early_buckets, reduced_bytes; /**< Totals so far. */
  double exposed_seconds, compute_seconds; /**< Host time in reductions, and in grains. */
} lockstep_counters;

/** Allows this process a context on another GPU, for snapshots and for the audit.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_team_declare_gpu(lockstep_team* team, int gpu);
/** Names this process's contexts on GPUs neither bound nor declared. "" when there are none.
 *  Local; no wait; fails here: device. */
LOCKSTEP_API const char* lockstep_team_audit(lockstep_team* team);
/** The first of the GPUs that this process sees. Null on a CPU team.
 *  Local; no wait; fails here: device. */
LOCKSTEP_API const lockstep_gpu_info* lockstep_team_gpus(lockstep_team* team);
/** The first of the purposes for which the library holds memory on this rank.
 *  Local; no wait; no errors. */
LOCKSTEP_API const lockstep_memory_use* lockstep_team_memory(lockstep_team* team);
/** This rank's totals since the team was made. Local; no wait; no errors. */
LOCKSTEP_API const lockstep_counters* lockstep_team_counters(lockstep_team* team);
/** Free memory on the bound device. Local; no wait; fails here: device. */
LOCKSTEP_API int64_t lockstep_team_free_bytes(const lockstep_team* team);
/** The rank with the most `compute_seconds`.
 *  Collective, between steps; waits for the ranks; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_team_slowest_rank(lockstep_team* team, int* rank);

#ifdef __cplusplus
}
#endif

#endif
