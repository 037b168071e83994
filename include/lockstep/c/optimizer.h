/* Update rules, with the formulas and defaults of PyTorch. */
#ifndef LOCKSTEP_C_OPTIMIZER_H
#define LOCKSTEP_C_OPTIMIZER_H

#include <lockstep/c/replica.h>
#include <lockstep/c/schedule.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Updates a replica in one fused pass. */
typedef struct lockstep_optimizer lockstep_optimizer;

/** Which update a group gets. */
typedef int lockstep_rule;
enum {
  LOCKSTEP_RULE_SGD,
  LOCKSTEP_RULE_ADAM,
  LOCKSTEP_RULE_ADAMW,
  LOCKSTEP_RULE_ADAGRAD,
  LOCKSTEP_RULE_CUSTOM
};

/** A whole tensor that a custom rule is to update. Its arrays are on the team's device. */
typedef struct lockstep_owned_tensor {
  const struct lockstep_owned_tensor* next; /**< The next record, or null. */
  int id;                                   /**< The tensor's place in its replica. */
  lockstep_dtype type;  /**< Of all its arrays: f64 for an f64 tensor, otherwise f32. */
  int dimensions;       /**< The length of `shape`. */
  int slot_count;       /**< The length of `slots`. */
  const int64_t* shape; /**< Extents, slowest first. */
  void* values;         /**< For a 16-bit tensor, its master. */
  void* gradient;       /**< Reduced, unscaled and clipped. The rule may overwrite it. */
  void* const* slots;   /**< In the order of their names. They start at zero. */
  int64_t step;         /**< The number of this update of the tensor, counted from 1. */
  double lr;            /**< With the schedule applied. */
  double weight_decay;  /**< The rule applies it, if it wants to. */
} lockstep_owned_tensor;

/** Updates a list of tensors, in order on the replica's stream, and makes no collective call. To
 *  fail, it returns what `lockstep_raise` does. */
typedef lockstep_status (*lockstep_update_function)(const lockstep_owned_tensor* first,
                                                    void* context);
/** The work that a tensor's update takes, in any unit, by which the ranks are balanced. */
typedef double (*lockstep_cost_function)(int id, void* context);

/** A rule and the tensors that share it. Start from one of the five functions below. Setting a
 *  field that the rule does not have is an error. */
typedef struct lockstep_group {
  size_t size;         /**< Set by the function that makes the struct. */
  lockstep_rule rule;  /**< How the tensors are updated. */
  bool nesterov;       /**< SGD */
  double lr;           /**< The learning rate. */
  double momentum;     /**< SGD */
  double beta1, beta2; /**< Adam, AdamW */
  double eps;          /**< Adam, AdamW, Adagrad */
  double weight_decay; /**< Every rule */
  const int* tensors;  /**< Ids. One group may list none, and takes all that no other lists. */
  int64_t count;       /**< The length of `tensors`. */
  bool amsgrad;        /**< Adam, AdamW */
  /* The rest is for a custom rule. */
  lockstep_update_function update; /**< Updates the tensors that this rank owns. */
  lockstep_cost_function cost;     /**< If it is null, that is the number of elements. */
  void* context;                   /**< Is passed to `update` and `cost`. */
  const char* slots; /**< The names of the arrays to keep for each tensor, between spaces. */
} lockstep_group;

/** Stochastic gradient descent. Local; no wait; no errors. */
static inline lockstep_group lockstep_sgd(double lr) {
  const lockstep_group group = {
      sizeof group, LOCKSTEP_RULE_SGD, false, lr, 0, 0, 0, 0, 0, NULL, 0, false, NULL, NULL, NULL,
      NULL};
  return group;
}

/** Adam. Local; no wait; no errors. */
static inline lockstep_group lockstep_adam(double lr) {
  lockstep_group group = lockstep_sgd(lr);
  group.rule = LOCKSTEP_RULE_ADAM;
  group.beta1 = 0.9;
  group.beta2 = 0.999;
  group.eps = 1e-8;
  return group;
}

/** Adam with decoupled weight decay. Local; no wait; no errors. */
static inline lockstep_group lockstep_adamw(double lr) {
  lockstep_group group = lockstep_adam(lr);
  group.rule = LOCKSTEP_RULE_ADAMW;
  group.weight_decay = 1e-2;
  return group;
}

/** Adagrad. Local; no wait; no errors. */
static inline lockstep_group lockstep_adagrad(double lr) {
  lockstep_group group = lockstep_sgd(lr);
  group.rule = LOCKSTEP_RULE_ADAGRAD;
  group.eps = 1e-10;
  return group;
}

/** An update rule of the caller's. Local; no wait; no errors. */
static inline lockstep_group lockstep_custom_rule(double lr, lockstep_update_function update,
                                                  void* context) {
  lockstep_group group = lockstep_sgd(lr);
  group.rule = LOCKSTEP_RULE_CUSTOM;
  group.update = update;
  group.context = context;
  return group;
}

/** Whether the ranks divide the optimizer's state. */
typedef int lockstep_sharding;
enum { LOCKSTEP_SHARD_AUTO, LOCKSTEP_SHARD_OFF, LOCKSTEP_SHARD_ON };

/** For `lockstep_optimizer_create`. */
typedef struct lockstep_optimizer_options {
  size_t size;             /**< Set by the function that makes the struct. */
  lockstep_sharding shard; /**< Whether each rank keeps only its share of the state (ZeRO-1). */
  double clip;             /**< The largest global gradient norm, or 0 for no clipping. */
  double ema;        /**< The decay of a moving average of the parameters, or 0 to keep none. */
  double skip_above; /**< A step with a larger global gradient norm is skipped. 0 skips none. */
} lockstep_optimizer_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_optimizer_options lockstep_optimizer_defaults(void) {
  const lockstep_optimizer_options options = {sizeof options, LOCKSTEP_SHARD_AUTO, 0, 0, 0};
  return options;
}

/** Every parameter and table belongs to exactly one of the `count` groups.
 *  Collective, between steps; waits for the ranks and the stream;
 *  fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_optimizer_create(lockstep_replica* model,
                                                       const lockstep_group* groups, int count,
                                                       const lockstep_optimizer_options* options,
                                                       lockstep_optimizer** optimizer);
/** Ends the optimizer.
 *  Collective; waits for the ranks only if the team ends with it; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_optimizer_destroy(lockstep_optimizer** optimizer);

/** Finishes the reduction, updates and clears the gradients.
 *  Collective;
 *  waits for the ranks, unless NCCL queues it, and the stream with tables or a custom rule;
 *  fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported. */
LOCKSTEP_API lockstep_status lockstep_optimizer_step(lockstep_optimizer* optimizer);
/** Takes the place of `_step`, and discards the gradients.
 *  Collective; waits for the ranks, unless NCCL queues it, and the stream if there are tables;
 *  fails on all: not_finite, limit, invalid_argument; fails here: invalid_state, unsupported. */
LOCKSTEP_API lockstep_status lockstep_optimizer_skip(lockstep_optimizer* optimizer);
/** Call it after each launch of a CUDA graph that captured a step.
 *  Collective, between steps; waits for the ranks, unless NCCL queues it;
 *  fails on all: not_finite, limit; fails here: invalid_state. */
LOCKSTEP_API lockstep_status lockstep_optimizer_replayed(lockstep_optimizer* optimizer);
/** Steps so far. Skipped steps count. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_optimizer_steps(const lockstep_optimizer* optimizer);
/** The steps that were not skipped, which is what a schedule counts.
 *  Local; waits for the stream; fails here: timeout, peer_failed. */
LOCKSTEP_API lockstep_status lockstep_optimizer_updates(const lockstep_optimizer* optimizer,
                                                        int64_t* updates);
/** Whether each rank keeps only its share of the state. Local; no wait; no errors. */
LOCKSTEP_API bool lockstep_optimizer_sharded(const lockstep_optimizer* optimizer);

/* These set something for every group that has it, or for one, in stream order. Every rank sets the
 * same, which the next step checks. */

/** Sets the rate of every group. Every rank sets the same.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_lr(lockstep_optimizer* optimizer, double lr);
/** Sets the rate of one group. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_group_lr(lockstep_optimizer* optimizer,
                                                             int group, double lr);
/** Sets the weight decay of every group. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_weight_decay(lockstep_optimizer* optimizer,
                                                                 double decay);
/** Sets the weight decay of one group. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status
lockstep_optimizer_set_group_weight_decay(lockstep_optimizer* optimizer, int group, double decay);
/** Sets the betas of every group that has them. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_betas(lockstep_optimizer* optimizer,
                                                          double beta1, double beta2);
/** Sets the betas of one group. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_group_betas(lockstep_optimizer* optimizer,
                                                                int group, double beta1,
                                                                double beta2);
/** Sets the momentum of every group that has one.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_momentum(lockstep_optimizer* optimizer,
                                                             double momentum);
/** Sets the momentum of one group. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_group_momentum(lockstep_optimizer* optimizer,
                                                                   int group, double momentum);
/** Sets the largest norm of the gradient, or 0 for none.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_clip(lockstep_optimizer* optimizer,
                                                         double clip);
/** Has the schedule multiply every group's rate from now on.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_schedule(lockstep_optimizer* optimizer,
                                                             const lockstep_schedule* schedule);

/** The rate that the schedule multiplies. Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API double lockstep_optimizer_lr(const lockstep_optimizer* optimizer, int group);
/** The rate of the next update.
 *  Local; waits for the stream; fails here: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_optimizer_scheduled_lr(const lockstep_optimizer* optimizer,
                                                             int group, double* lr);
/** Takes a score, of which lower is better, and lowers every group's rate once the scores have
 *  stopped improving.
 *  Collective, between steps; waits for the ranks; fails on all: invalid_argument, mismatch. */
LOCKSTEP_API lockstep_status
lockstep_optimizer_reduce_on_plateau(lockstep_optimizer* optimizer, double score,
                                     const lockstep_plateau_options* options, bool* reduced);

/** Puts the moving average into the replica's parameters, or the trained ones back.
 *  Collective, between steps; waits for the ranks; fails on all: invalid_state. */
LOCKSTEP_API lockstep_status lockstep_optimizer_use_average(lockstep_optimizer* optimizer,
                                                            bool use);
/** Whether the parameters hold the moving average. Local; no wait; no errors. */
LOCKSTEP_API bool lockstep_optimizer_using_average(const lockstep_optimizer* optimizer);

/** The names of the state that is kept for a tensor, between spaces. Valid until the next call.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_optimizer_slots(lockstep_optimizer* optimizer, int id);
/** Copies a whole slot to host or device memory. A rank that does not need it passes null.
 *  Collective, between steps; waits for the ranks and the stream;
 *  fails on all: invalid_argument, mismatch. */
LOCKSTEP_API lockstep_status lockstep_optimizer_read_slot(const lockstep_optimizer* optimizer,
                                                          int id, const char* slot, void* to,
                                                          int64_t count, lockstep_dtype type);
/** Overwrites a whole slot. Every rank passes the same elements.
 *  Collective, between steps; waits for the ranks and the stream;
 *  fails on all: invalid_argument, mismatch. */
LOCKSTEP_API lockstep_status lockstep_optimizer_write_slot(lockstep_optimizer* optimizer, int id,
                                                           const char* slot, const void* from,
                                                           int64_t count, lockstep_dtype type);
/** Sets the counts of steps and of updates, for a run that began elsewhere.
 *  Collective, between steps; waits for the ranks and the stream;
 *  fails on all: invalid_argument, mismatch. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_steps(lockstep_optimizer* optimizer,
                                                          int64_t steps);

#ifdef __cplusplus
}
#endif

#endif
