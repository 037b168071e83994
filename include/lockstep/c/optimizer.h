/* Update rules, with the formulas and defaults of PyTorch. */
#ifndef LOCKSTEP_C_OPTIMIZER_H
#define LOCKSTEP_C_OPTIMIZER_H

#include <lockstep/c/replica.h>
#include <lockstep/c/schedule.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lockstep_optimizer lockstep_optimizer;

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
  const struct lockstep_owned_tensor* next;
  int id;
  lockstep_dtype type; /**< Of all its arrays: f64 for an f64 tensor, otherwise f32. */
  int dimensions;
  int slot_count;
  const int64_t* shape;
  void* values;       /**< For a 16-bit tensor, its master. */
  void* gradient;     /**< Reduced, unscaled and clipped. The rule may overwrite it. */
  void* const* slots; /**< In the order of their names. They start at zero. */
  int64_t step;       /**< The number of this update of the tensor, counted from 1. */
  double lr;          /**< With the schedule applied. */
  double weight_decay;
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
  size_t size;
  lockstep_rule rule;
  bool nesterov; /**< SGD */
  double lr;
  double momentum;     /**< SGD */
  double beta1, beta2; /**< Adam, AdamW */
  double eps;          /**< Adam, AdamW, Adagrad */
  double weight_decay;
  const int* tensors; /**< Ids. One group may list none, and takes all that no other lists. */
  int64_t count;      /**< The length of `tensors`. */
  bool amsgrad;       /**< Adam, AdamW */
  /* The rest is for a custom rule. */
  lockstep_update_function update;
  lockstep_cost_function cost; /**< If it is null, that is the number of elements. */
  void* context;
  const char* slots; /**< The names of the arrays to keep for each tensor, between spaces. */
} lockstep_group;

static inline lockstep_group lockstep_sgd(double lr) {
  const lockstep_group group = {
      sizeof group, LOCKSTEP_RULE_SGD, false, lr, 0, 0, 0, 0, 0, NULL, 0, false, NULL, NULL, NULL,
      NULL};
  return group;
}

static inline lockstep_group lockstep_adam(double lr) {
  lockstep_group group = lockstep_sgd(lr);
  group.rule = LOCKSTEP_RULE_ADAM;
  group.beta1 = 0.9;
  group.beta2 = 0.999;
  group.eps = 1e-8;
  return group;
}

static inline lockstep_group lockstep_adamw(double lr) {
  lockstep_group group = lockstep_adam(lr);
  group.rule = LOCKSTEP_RULE_ADAMW;
  group.weight_decay = 1e-2;
  return group;
}

static inline lockstep_group lockstep_adagrad(double lr) {
  lockstep_group group = lockstep_sgd(lr);
  group.rule = LOCKSTEP_RULE_ADAGRAD;
  group.eps = 1e-10;
  return group;
}

static inline lockstep_group lockstep_custom_rule(double lr, lockstep_update_function update,
                                                  void* context) {
  lockstep_group group = lockstep_sgd(lr);
  group.rule = LOCKSTEP_RULE_CUSTOM;
  group.update = update;
  group.context = context;
  return group;
}

typedef int lockstep_sharding;
enum { LOCKSTEP_SHARD_AUTO, LOCKSTEP_SHARD_OFF, LOCKSTEP_SHARD_ON };

typedef struct lockstep_optimizer_options {
  size_t size;
  lockstep_sharding shard; /**< Whether each rank keeps only its share of the state (ZeRO-1). */
  double clip;             /**< The largest global gradient norm, or 0 for no clipping. */
  double ema;        /**< The decay of a moving average of the parameters, or 0 to keep none. */
  double skip_above; /**< A step with a larger global gradient norm is skipped. 0 skips none. */
} lockstep_optimizer_options;

static inline lockstep_optimizer_options lockstep_optimizer_defaults(void) {
  const lockstep_optimizer_options options = {sizeof options, LOCKSTEP_SHARD_AUTO, 0, 0, 0};
  return options;
}

/** Collective. Every parameter and table belongs to exactly one of the `count` groups. */
LOCKSTEP_API lockstep_status lockstep_optimizer_create(lockstep_replica* model,
                                                       const lockstep_group* groups, int count,
                                                       const lockstep_optimizer_options* options,
                                                       lockstep_optimizer** optimizer);
LOCKSTEP_API lockstep_status lockstep_optimizer_destroy(lockstep_optimizer** optimizer);

/** Collective. Finishes the reduction, updates and clears the gradients. */
LOCKSTEP_API lockstep_status lockstep_optimizer_step(lockstep_optimizer* optimizer);
/** Collective. Takes the place of `_step`, and discards the gradients. */
LOCKSTEP_API lockstep_status lockstep_optimizer_skip(lockstep_optimizer* optimizer);
/** Collective. Call it after each launch of a CUDA graph that captured a step. */
LOCKSTEP_API lockstep_status lockstep_optimizer_replayed(lockstep_optimizer* optimizer);
/** Steps so far. Skipped steps count. */
LOCKSTEP_API int64_t lockstep_optimizer_steps(const lockstep_optimizer* optimizer);
/** The steps that were not skipped, which is what a schedule counts. Waits for the stream. */
LOCKSTEP_API lockstep_status lockstep_optimizer_updates(const lockstep_optimizer* optimizer,
                                                        int64_t* updates);
LOCKSTEP_API bool lockstep_optimizer_sharded(const lockstep_optimizer* optimizer);

/* These set something for every group that has it, or for one, in stream order. Every rank sets the
 * same, which the next step checks. */

LOCKSTEP_API lockstep_status lockstep_optimizer_set_lr(lockstep_optimizer* optimizer, double lr);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_group_lr(lockstep_optimizer* optimizer,
                                                             int group, double lr);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_weight_decay(lockstep_optimizer* optimizer,
                                                                 double decay);
LOCKSTEP_API lockstep_status
lockstep_optimizer_set_group_weight_decay(lockstep_optimizer* optimizer, int group, double decay);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_betas(lockstep_optimizer* optimizer,
                                                          double beta1, double beta2);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_group_betas(lockstep_optimizer* optimizer,
                                                                int group, double beta1,
                                                                double beta2);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_momentum(lockstep_optimizer* optimizer,
                                                             double momentum);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_group_momentum(lockstep_optimizer* optimizer,
                                                                   int group, double momentum);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_clip(lockstep_optimizer* optimizer,
                                                         double clip);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_schedule(lockstep_optimizer* optimizer,
                                                             const lockstep_schedule* schedule);

/** The rate that the schedule multiplies. */
LOCKSTEP_API double lockstep_optimizer_lr(const lockstep_optimizer* optimizer, int group);
/** The rate of the next update. Waits for the replica's stream. */
LOCKSTEP_API lockstep_status lockstep_optimizer_scheduled_lr(const lockstep_optimizer* optimizer,
                                                             int group, double* lr);
/** Collective. Takes a score, of which lower is better, and lowers every group's rate once the
 *  scores have stopped improving. */
LOCKSTEP_API lockstep_status
lockstep_optimizer_reduce_on_plateau(lockstep_optimizer* optimizer, double score,
                                     const lockstep_plateau_options* options, bool* reduced);

/** Collective. Puts the moving average into the replica's parameters, or the trained ones back. */
LOCKSTEP_API lockstep_status lockstep_optimizer_use_average(lockstep_optimizer* optimizer,
                                                            bool use);
LOCKSTEP_API bool lockstep_optimizer_using_average(const lockstep_optimizer* optimizer);

/** The names of the state that is kept for a tensor, between spaces. Valid until the next call. */
LOCKSTEP_API const char* lockstep_optimizer_slots(lockstep_optimizer* optimizer, int id);
/** Collective. Copies a whole slot to host or device memory. A rank that does not need it passes
 *  null. Waits for the replica's stream. */
LOCKSTEP_API lockstep_status lockstep_optimizer_read_slot(const lockstep_optimizer* optimizer,
                                                          int id, const char* slot, void* to,
                                                          int64_t count, lockstep_dtype type);
/** Collective. Overwrites a whole slot. Every rank passes the same elements. Waits likewise. */
LOCKSTEP_API lockstep_status lockstep_optimizer_write_slot(lockstep_optimizer* optimizer, int id,
                                                           const char* slot, const void* from,
                                                           int64_t count, lockstep_dtype type);
/** Collective. Sets the counts of steps and of updates, for a run that began elsewhere. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_steps(lockstep_optimizer* optimizer,
                                                          int64_t steps);

#ifdef __cplusplus
}
#endif

#endif
