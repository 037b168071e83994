/* Schedules for an optimizer's rates. lockstep/schedule.hpp has their formulas. */
#ifndef LOCKSTEP_C_SCHEDULE_H
#define LOCKSTEP_C_SCHEDULE_H

#include <lockstep/c/types.h>

/** The curve that a schedule follows. */
typedef int lockstep_schedule_kind;
enum {
  LOCKSTEP_SCHEDULE_CONSTANT,
  LOCKSTEP_SCHEDULE_LINEAR,
  LOCKSTEP_SCHEDULE_COSINE,
  LOCKSTEP_SCHEDULE_STEP_DECAY
};

/** Start from one of the four functions below. Setting a field that the schedule does not have is
 *  an error. */
typedef struct lockstep_schedule {
  size_t size;                 /**< Set by the function that makes the struct. */
  lockstep_schedule_kind kind; /**< Which curve it follows. */
  int64_t warmup;              /**< The updates over which the rate rises. */
  int64_t total;               /**< Linear, cosine: the update at which the rate reaches its end. */
  double end;                  /**< Linear, cosine: the last rate, as a fraction of the first. */
  int64_t every;               /**< Step decay */
  double factor;               /**< Step decay */
} lockstep_schedule;

/** A rate that rises for `warmup` updates, and then stays. Local; no wait; no errors. */
static inline lockstep_schedule lockstep_constant(int64_t warmup) {
  const lockstep_schedule schedule = {
      sizeof schedule, LOCKSTEP_SCHEDULE_CONSTANT, warmup, 0, 0, 0, 0};
  return schedule;
}

/** After the warm-up, the rate falls in a straight line until update `total`.
 *  Local; no wait; no errors. */
static inline lockstep_schedule lockstep_linear(int64_t warmup, int64_t total) {
  lockstep_schedule schedule = lockstep_constant(warmup);
  schedule.kind = LOCKSTEP_SCHEDULE_LINEAR;
  schedule.total = total;
  return schedule;
}

/** After the warm-up, the rate falls along half a cosine until update `total`.
 *  Local; no wait; no errors. */
static inline lockstep_schedule lockstep_cosine(int64_t warmup, int64_t total) {
  lockstep_schedule schedule = lockstep_linear(warmup, total);
  schedule.kind = LOCKSTEP_SCHEDULE_COSINE;
  return schedule;
}

/** After the warm-up, the rate is multiplied by `factor` at intervals of `every` updates.
 *  Local; no wait; no errors. */
static inline lockstep_schedule lockstep_step_decay(int64_t warmup, int64_t every) {
  lockstep_schedule schedule = lockstep_constant(warmup);
  schedule.kind = LOCKSTEP_SCHEDULE_STEP_DECAY;
  schedule.every = every;
  schedule.factor = 0.1;
  return schedule;
}

/** Meanings and defaults are those of PyTorch's ReduceLROnPlateau. */
typedef struct lockstep_plateau_options {
  size_t size;      /**< Set by the function that makes the struct. */
  double factor;    /**< Multiplies the rate at each reduction. */
  int64_t patience; /**< How many scores in a row may fail to improve. */
  double threshold; /**< The fraction by which a score must improve on the best. */
  int64_t cooldown; /**< How many scores after a reduction do not count. */
  double min_lr;    /**< No rate is lowered past this. */
} lockstep_plateau_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_plateau_options lockstep_plateau_defaults(void) {
  const lockstep_plateau_options options = {sizeof options, 0.1, 10, 1e-4, 0, 0};
  return options;
}

#endif
