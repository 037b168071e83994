/* Update rules, with the formulas and defaults of PyTorch. */
#ifndef LOCKSTEP_C_OPTIMIZER_H
#define LOCKSTEP_C_OPTIMIZER_H

#include <lockstep/c/replica.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lockstep_optimizer lockstep_optimizer;

typedef int lockstep_rule;
enum { LOCKSTEP_RULE_SGD, LOCKSTEP_RULE_ADAM, LOCKSTEP_RULE_ADAMW, LOCKSTEP_RULE_ADAGRAD };

/** A rule and the tensors that share it. Start from one of the four functions below. Setting a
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
} lockstep_group;

static inline lockstep_group lockstep_sgd(double lr) {
  const lockstep_group group = {sizeof group, LOCKSTEP_RULE_SGD, false, lr, 0, 0, 0, 0, 0, NULL, 0,
                                false};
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

typedef int lockstep_sharding;
enum { LOCKSTEP_SHARD_AUTO, LOCKSTEP_SHARD_OFF, LOCKSTEP_SHARD_ON };

typedef struct lockstep_optimizer_options {
  size_t size;
  lockstep_sharding shard; /**< Whether each rank keeps only its share of the state (ZeRO-1). */
  double clip;             /**< The largest global gradient norm, or 0 for no clipping. */
} lockstep_optimizer_options;

static inline lockstep_optimizer_options lockstep_optimizer_defaults(void) {
  const lockstep_optimizer_options options = {sizeof options, LOCKSTEP_SHARD_AUTO, 0};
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
/** Collective. Call it after each launch of a CUDA graph that captured a step. */
LOCKSTEP_API lockstep_status lockstep_optimizer_replayed(lockstep_optimizer* optimizer);
/** Steps so far. Skipped steps count. */
LOCKSTEP_API int64_t lockstep_optimizer_steps(const lockstep_optimizer* optimizer);
/** Sets the rate of every group, or of one, in stream order. Every rank sets the same. */
LOCKSTEP_API lockstep_status lockstep_optimizer_set_lr(lockstep_optimizer* optimizer, double lr);
LOCKSTEP_API lockstep_status lockstep_optimizer_set_group_lr(lockstep_optimizer* optimizer,
                                                             int group, double lr);
LOCKSTEP_API double lockstep_optimizer_lr(const lockstep_optimizer* optimizer, int group);
LOCKSTEP_API bool lockstep_optimizer_sharded(const lockstep_optimizer* optimizer);

#ifdef __cplusplus
}
#endif

#endif
