/* Schedules for an optimizer's rates. lockstep/schedule.hpp has their formulas. */
#ifndef LOCKSTEP_C_SCHEDULE_H
#define LOCKSTEP_C_SCHEDULE_H

#include <lockstep/c/types.h>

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
  size_t size;
  lockstep_schedule_kind kind;
  int64_t warmup;
  int64_t total; /**< Linear, cosine: the update at which the rate reaches its end. */
  double end;    /**< Linear, cosine: the last rate, as a fraction of the first. */
  int64_t every; /**< Step decay */
  double factor; /**< Step decay */
} lockstep_schedule;

static inline lockstep_schedule lockstep_constant(int64_t warmup) {
  const lockstep_schedule schedule = {
      sizeof schedule, LOCKSTEP_SCHEDULE_CONSTANT, warmup, 0, 0, 0, 0};
  return schedule;
}

static inline lockstep_schedule lockstep_linear(int64_t warmup, int64_t total) {
  lockstep_schedule schedule = lockstep_constant(warmup);
  schedule.kind = LOCKSTEP_SCHEDULE_LINEAR;
  schedule.total = total;
  return schedule;
}

static inline lockstep_schedule lockstep_cosine(int64_t warmup, int64_t total) {
  lockstep_schedule schedule = lockstep_linear(warmup, total);
  schedule.kind = LOCKSTEP_SCHEDULE_COSINE;
  return schedule;
}

static inline lockstep_schedule lockstep_step_decay(int64_t warmup, int64_t every) {
  lockstep_schedule schedule = lockstep_constant(warmup);
  schedule.kind = LOCKSTEP_SCHEDULE_STEP_DECAY;
  schedule.every = every;
  schedule.factor = 0.1;
  return schedule;
}

/** Meanings and defaults are those of PyTorch's ReduceLROnPlateau. */
typedef struct lockstep_plateau_options {
  size_t size;
  double factor;
  int64_t patience;
  double threshold;
  int64_t cooldown;
  double min_lr;
} lockstep_plateau_options;

static inline lockstep_plateau_options lockstep_plateau_defaults(void) {
  const lockstep_plateau_options options = {sizeof options, 0.1, 10, 1e-4, 0, 0};
  return options;
}

#endif
