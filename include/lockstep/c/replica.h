/* A rank's copy of a model, the reduction of its gradients, and snapshots of it. */
#ifndef LOCKSTEP_C_REPLICA_H
#define LOCKSTEP_C_REPLICA_H

#include <lockstep/c/team.h>

#ifdef __cplusplus
extern "C" {
#endif

/** This rank's copy of a model. */
typedef struct lockstep_replica lockstep_replica;
/** Consistent copies of a replica, for other threads. */
typedef struct lockstep_snapshots lockstep_snapshots;

/** What a replica does with a tensor. */
typedef int lockstep_tensor_kind;
enum {
  LOCKSTEP_KIND_PARAMETER,
  LOCKSTEP_KIND_BUFFER,
  LOCKSTEP_KIND_TABLE,
  LOCKSTEP_KIND_RANK_STATE
};

/** The description of one tensor. Start from one of the four functions below. A tensor's id is its
 *  place, from 0, in the array that its replica was made from. */
typedef struct lockstep_tensor {
  size_t size;                  /**< Set by the function that makes the struct. */
  lockstep_tensor_kind kind;    /**< What the replica does with it. */
  lockstep_dtype type;          /**< Of the elements. */
  const char* name;             /**< Unique within the replica. */
  const int64_t* shape;         /**< Extents, slowest first. */
  int dimensions;               /**< The length of `shape`. */
  lockstep_dtype gradient_type; /**< The tensor's own type, or f32 for a 16-bit tensor. */
  void* values;     /**< Memory to adopt, on the team's device; or null for the library's. */
  void* gradient;   /**< The same for a parameter's gradient. */
  int64_t max_rows; /**< The most rows of a table's gradient, a rank and a step; 0 for no limit. */
  bool frozen;      /**< Whether it starts frozen. */
  int uses;         /**< How many times a grain makes it ready, as for tied weights. */
} lockstep_tensor;

/** Replicated and trained, with a dense gradient. Local; no wait; no errors. */
static inline lockstep_tensor lockstep_parameter(const char* name, lockstep_dtype type,
                                                 int dimensions, const int64_t* shape) {
  const lockstep_tensor tensor = {sizeof tensor, LOCKSTEP_KIND_PARAMETER,
                                  type,          name,
                                  shape,         dimensions,
                                  type,          NULL,
                                  NULL,          0,
                                  false,         1};
  return tensor;
}

/** Replicated and saved, never trained. Local; no wait; no errors. */
static inline lockstep_tensor lockstep_buffer(const char* name, lockstep_dtype type, int dimensions,
                                              const int64_t* shape) {
  lockstep_tensor tensor = lockstep_parameter(name, type, dimensions, shape);
  tensor.kind = LOCKSTEP_KIND_BUFFER;
  return tensor;
}

/** Replicated and trained, with a row-sparse gradient. Local; no wait; no errors. */
static inline lockstep_tensor lockstep_table(const char* name, lockstep_dtype type, int dimensions,
                                             const int64_t* shape, int64_t max_rows) {
  lockstep_tensor tensor = lockstep_parameter(name, type, dimensions, shape);
  tensor.kind = LOCKSTEP_KIND_TABLE;
  tensor.max_rows = max_rows;
  return tensor;
}

/** Saved for each rank, never replicated. Local; no wait; no errors. */
static inline lockstep_tensor lockstep_rank_state(const char* name, lockstep_dtype type,
                                                  int dimensions, const int64_t* shape) {
  lockstep_tensor tensor = lockstep_parameter(name, type, dimensions, shape);
  tensor.kind = LOCKSTEP_KIND_RANK_STATE;
  return tensor;
}

/** How gradients and losses are combined over samples. */
typedef int lockstep_reduction;
enum { LOCKSTEP_SUM, LOCKSTEP_MEAN };

/** The 16-bit type, if any, in which gradients travel between ranks. */
typedef int lockstep_compression;
enum { LOCKSTEP_COMPRESS_NONE, LOCKSTEP_COMPRESS_BF16, LOCKSTEP_COMPRESS_FP16 };

/** How a rank adds up its grains: in f32 or f64, or in the gradient itself. In place, a 16-bit
 *  gradient is rounded at every addition, also between ranks. `reproducible` overrides it. */
typedef int lockstep_accumulation;
enum { LOCKSTEP_ACCUMULATE_EXACT, LOCKSTEP_ACCUMULATE_IN_PLACE };

/** How the ranks' gradients are summed. The library chooses, from the options and the team. */
typedef int lockstep_reduce_method;
enum { LOCKSTEP_METHOD_ALLREDUCE, LOCKSTEP_METHOD_PARTITIONED, LOCKSTEP_METHOD_SHARED_MEMORY };
/** The name of a way to reduce, such as "allreduce".
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_reduce_method_name(lockstep_reduce_method method);

/** The library is about to read or write the values; is about to end this rank's step; or has
 *  written the values. Later releases may add events. */
typedef int lockstep_event;
enum { LOCKSTEP_EVENT_ACCESS, LOCKSTEP_EVENT_FINISH, LOCKSTEP_EVENT_UPDATE };

/** An option left at 0 is read from the variable named beside it. */
typedef struct lockstep_replica_options {
  size_t size;                   /**< Set by the function that makes the struct. */
  lockstep_stream stream;        /**< Orders all of the replica's work. */
  lockstep_reduction grain;      /**< What the caller adds for a grain. */
  lockstep_reduction result;     /**< What the global batch yields. */
  lockstep_compression compress; /**< The type in which gradients travel. */
  bool error_feedback;           /**< Carries what compression rounds away into the next step. */
  bool reproducible;             /**< The same bits on any number of ranks. */
  bool overlap;         /**< Lets `_ready` launch buckets; otherwise all leave in `_finish`. */
  int64_t bucket_bytes; /**< LOCKSTEP_BUCKET, or 25 MiB. */
  double loss_scale;    /**< The first loss scale; by default 65,536 with f16, else a fixed 1. */
  int64_t loss_scale_interval;        /**< Good steps before the scale doubles. 0 fixes it. */
  int64_t max_skipped;                /**< More skipped steps in a row are an error. */
  int64_t check_every;                /**< Steps between checks for drift. LOCKSTEP_CHECK_EVERY */
  lockstep_accumulation accumulation; /**< How a rank adds up its grains. */
} lockstep_replica_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_replica_options lockstep_replica_defaults(void) {
  const lockstep_replica_options options = {sizeof options,
                                            NULL,
                                            LOCKSTEP_SUM,
                                            LOCKSTEP_MEAN,
                                            LOCKSTEP_COMPRESS_NONE,
                                            false,
                                            false,
                                            true,
                                            0,
                                            0,
                                            2000,
                                            100,
                                            0,
                                            LOCKSTEP_ACCUMULATE_EXACT};
  return options;
}

/** Every rank lists the same tensors, in the order that the forward pass uses them. Names and
 *  shapes are copied. Memory that the library allocates starts at zero.
 *  Collective, between steps; waits for the ranks and the stream;
 *  fails on all: invalid_argument, mismatch, limit, unsupported, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_replica_create(lockstep_team* team,
                                                     const lockstep_tensor* tensors, int count,
                                                     const lockstep_replica_options* options,
                                                     lockstep_replica** model);
/** Ends the replica.
 *  Collective; waits for the ranks only if the team ends with it; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_replica_destroy(lockstep_replica** model);

/** The number of tensors. Local; no wait; no errors. */
LOCKSTEP_API int lockstep_replica_size(const lockstep_replica* model);
/** The id of a tensor. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API int lockstep_replica_find(const lockstep_replica* model, const char* name);
/** A tensor as it was described. Valid as long as the handle.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const lockstep_tensor* lockstep_replica_tensor(const lockstep_replica* model, int id);
/** The stream that orders the replica's work. Local; no wait; no errors. */
LOCKSTEP_API lockstep_stream lockstep_replica_stream(const lockstep_replica* model);
/** Memory on the team's device. No address ever changes.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API void* lockstep_replica_values(const lockstep_replica* model, int id);
/** Callers only add to it, between `_begin` and `_ready`. After `_finish` it is the reduced one.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API void* lockstep_replica_gradient(const lockstep_replica* model, int id);

/** Copies the root's parameters, tables and buffers to every rank, in place.
 *  Collective, between steps; waits for the ranks, unless NCCL queues it;
 *  fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_replica_replicate(lockstep_replica* model, int root);
/** Says that every rank has written the same new values, so that fp32 masters follow them.
 *  Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_replica_changed(lockstep_replica* model);
/** Has `callback(context)` called whenever the library has queued writes to the values. Null
 *  removes it.
 *  Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_replica_on_update(lockstep_replica* model,
                                                        void (*callback)(void*), void* context);
/** For adapters to other frameworks. Has `observer(event, context)` called until the replica is
 *  destroyed. To refuse the call on every rank, it returns the result of `lockstep_raise`.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_replica_observe(
    lockstep_replica* model, lockstep_status (*observer)(lockstep_event, void*), void* context);
/** How steps are reduced. Ask between steps. Local; no wait; no errors. */
LOCKSTEP_API lockstep_reduce_method lockstep_replica_reduce_method(const lockstep_replica* model);
/** Whether a tensor is frozen now. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API bool lockstep_replica_frozen(const lockstep_replica* model, int id);
/** Gives every rank the root's buffers.
 *  Collective, between steps; waits for the ranks, unless NCCL queues it;
 *  fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_replica_broadcast_buffers(lockstep_replica* model, int root);
/** Averages floating-point buffers, and gives the others rank 0's values.
 *  Collective, between steps; waits for the ranks, unless NCCL queues it;
 *  fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_replica_average_buffers(lockstep_replica* model);
/** LOCKSTEP_ERROR_DRIFT unless parameters and tables match bit for bit.
 *  Collective, between steps; waits for the ranks and the stream; fails on all: drift. */
LOCKSTEP_API lockstep_status lockstep_replica_check_identical(lockstep_replica* model);
/** A frozen tensor is neither awaited nor updated. Call it on every rank, between steps.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_freeze(lockstep_replica* model, int id, bool frozen);

/** Opens a grain. Null stands for this rank's only grain, of weight 1.
 *  Local; no wait;
 *  fails here: invalid_argument, invalid_state, unsupported, timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_replica_begin(lockstep_replica* model,
                                                    const lockstep_grain* grain);
/** Whether a grain is open. For any thread. Local; no wait; no errors. */
LOCKSTEP_API bool lockstep_replica_in_grain(const lockstep_replica* model);
/** Changes the weight of the current grain, before its first `_ready`.
 *  Local; no wait; fails here: invalid_argument, invalid_state, unsupported. */
LOCKSTEP_API lockstep_status lockstep_replica_set_weight(lockstep_replica* model, double weight);
/** Adds to the current grain's loss, which is a sum or a mean as its gradient is, and unscaled.
 *  Local; no wait; fails here: invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_add_loss(lockstep_replica* model, double loss);
/** The same for kernels: a number on the team's device, to add to on the replica's stream.
 *  Local; no wait; no errors. */
LOCKSTEP_API double* lockstep_replica_loss_slot(const lockstep_replica* model);
/** The factor to apply to every gradient, on the team's device. It is 1 unless fp16 is in use.
 *  Local; no wait; no errors. */
LOCKSTEP_API const float* lockstep_replica_loss_scale(const lockstep_replica* model);
/** Says that the current grain adds no more to this gradient. For any thread; never blocks.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_ready(lockstep_replica* model, int id);
/** The same, for a gradient written on another stream.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_ready_on(lockstep_replica* model, int id,
                                                       lockstep_stream stream);
/** Like `_ready`, for a gradient that the grain has left in the caller's memory on the team's
 *  device. The grain must not also add to the replica's gradient, unless the tensor is tied. The
 *  memory may be overwritten. It is the caller's again after the next `_begin`, `_clear` or
 *  optimizer's step, in the order of the replica's stream, and not yet after `_finish`.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_hand_over(lockstep_replica* model, int id,
                                                        void* gradient);
/** The same, for a gradient written on another stream.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_hand_over_on(lockstep_replica* model, int id,
                                                           void* gradient, lockstep_stream stream);
/** Adds rows to a table's gradient, in stream order. Both arrays are on the team's device.
 *  `first_row` is the index that stands for the first row: usually 0.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_add_rows(lockstep_replica* model, int id,
                                                       const int64_t* indices, const void* values,
                                                       int64_t count, int64_t first_row);
/** Completes the reduction and leaves it, unscaled, in the gradients. A second call does
 *  nothing.
 *  Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
 *  fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported. */
LOCKSTEP_API lockstep_status lockstep_replica_finish(lockstep_replica* model);
/** Completes the reduction far enough for the results below. The gradients cannot be read. The
 *  optimizer's step or skip follows, or `_clear`. A second call does nothing.
 *  Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
 *  fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported. */
LOCKSTEP_API lockstep_status lockstep_replica_assess(lockstep_replica* model);
/** Discards a finished gradient, so that the next step can begin.
 *  Local; no wait; fails here: invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_clear(lockstep_replica* model);

/** The outcome of one step, for a log. */
typedef struct lockstep_step_results {
  int64_t step;          /**< Counted from 1, and across resumes. 0 if no step has results yet. */
  double loss;           /**< Of the global batch. */
  double weight;         /**< The total weight of the global batch. */
  double gradient_norm;  /**< The global L2 norm, before clipping. */
  int64_t skipped_steps; /**< Up to and including this one. */
} lockstep_step_results;

/** The results of the newest step that the device has got through, valid until the next call.
 *  Local; no wait; fails here: timeout, peer_failed. */
LOCKSTEP_API const lockstep_step_results* lockstep_replica_latest(lockstep_replica* model);

/* Results of the last finished step, the same on every rank. Each waits for the replica's stream,
 * and so can report a failed reduction. */

/** The loss of the last finished step, which is the same on every rank.
 *  Local; waits for the stream; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_replica_loss(const lockstep_replica* model, double* loss);
/** The total weight of the global batch.
 *  Local; waits for the stream; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_replica_weight(const lockstep_replica* model, double* weight);
/** The global L2 norm, before clipping.
 *  Local; waits for the stream; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_replica_gradient_norm(const lockstep_replica* model,
                                                            double* norm);
/** That of one parameter or table. Only between steps.
 *  Local; waits for the stream; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_gradient_norm_of(const lockstep_replica* model,
                                                               int id, double* norm);
/** Whether no rank had a grain.
 *  Local; waits for the stream; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_replica_idle(const lockstep_replica* model, bool* idle);
/** Whether any rank had a gradient for a tensor.
 *  Local; waits for the stream; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_replica_used(const lockstep_replica* model, int id,
                                                   bool* used);
/** The first tensor with a NaN or an infinity in its gradient, which skips the step; or -1.
 *  Local; waits for the stream; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_replica_nonfinite_tensor(const lockstep_replica* model,
                                                               int* id);
/** How many steps have been skipped, for any reason.
 *  Local; waits for the stream; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_replica_skipped_steps(const lockstep_replica* model,
                                                            int64_t* steps);
/** A table's reduced gradient, on the team's device, between `_finish` and `_clear`. Indices
 *  ascend; values are f64 for an f64 table, else f32.
 *  Local; waits for the stream; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_replica_rows(const lockstep_replica* model, int id,
                                                   const int64_t** indices, const void** values,
                                                   int64_t* count);

/** Keeps `slots` copies of the model, 2 to 1,024, for other threads. Nothing here is collective.
 *  Local; no wait; fails here: invalid_argument, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_snapshots_create(lockstep_replica* model, int slots,
                                                       lockstep_snapshots** snapshots);
/** Frees the copies.
 *  Local; waits for the streams of unfinished reads; no errors. */
LOCKSTEP_API lockstep_status lockstep_snapshots_destroy(lockstep_snapshots** snapshots);
/** The size of a snapshot. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_snapshots_bytes(const lockstep_snapshots* snapshots);
/** Where a tensor starts within a snapshot, in bytes.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API int64_t lockstep_snapshots_offset(const lockstep_snapshots* snapshots, int id);
/** For the thread that steps. `published` is false while readers hold every spare slot.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_snapshots_publish(lockstep_snapshots* snapshots,
                                                        int64_t version, bool* published);
/** For any thread: copies the newest snapshot to `to`. `version` is -1 if there is none yet.
 *  Local; waits for the stream at most, if `to` is host memory;
 *  fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_snapshots_read(lockstep_snapshots* snapshots, void* to,
                                                     lockstep_stream stream, int64_t* version);

#ifdef __cplusplus
}
#endif

#endif
