/* L-BFGS by reverse communication: evaluate each point that `_next` gives, and then call `_step`.
 */
#ifndef LOCKSTEP_C_LBFGS_H
#define LOCKSTEP_C_LBFGS_H

#include <lockstep/c/replica.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lockstep_lbfgs lockstep_lbfgs;

typedef struct lockstep_lbfgs_options {
  size_t size;
  int64_t history;           /**< How many past moves shape the next one. */
  double gradient_tolerance; /**< Of the largest element of the projected gradient. */
  double loss_tolerance;     /**< Of an iteration's decrease, divided by max(loss, 1). */
  double first_move;         /**< The L2 length of the first trial. */
  int64_t max_trials;        /**< Evaluations in one line search. */
} lockstep_lbfgs_options;

static inline lockstep_lbfgs_options lockstep_lbfgs_defaults(void) {
  const lockstep_lbfgs_options options = {sizeof options, 10, 1e-5, 2.220446049250313e-9, 1, 20};
  return options;
}

typedef int lockstep_lbfgs_outcome;
enum {
  LOCKSTEP_LBFGS_RUNNING,
  LOCKSTEP_LBFGS_SMALL_GRADIENT,
  LOCKSTEP_LBFGS_SMALL_DECREASE,
  LOCKSTEP_LBFGS_STALLED
};
LOCKSTEP_API const char* lockstep_lbfgs_status_name(lockstep_lbfgs_outcome status);

/** Collective. It takes the place of an optimizer. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_create(lockstep_replica* model,
                                                   const lockstep_lbfgs_options* options,
                                                   lockstep_lbfgs** lbfgs);
LOCKSTEP_API lockstep_status lockstep_lbfgs_destroy(lockstep_lbfgs** lbfgs);

/** Collective. Keeps every element of a parameter between two numbers, which may be infinite. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_set_bounds(lockstep_lbfgs* lbfgs, int id, double lower,
                                                       double upper);
/** Collective. The same with two arrays of the parameter's type and size, in host or device memory.
 */
LOCKSTEP_API lockstep_status lockstep_lbfgs_set_element_bounds(lockstep_lbfgs* lbfgs, int id,
                                                               const void* lower, const void* upper,
                                                               int64_t count, lockstep_dtype type);

/** Collective. Puts the next point to evaluate into the parameters. Once it is done, it puts the
 *  best point there, and `more` is false. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_next(lockstep_lbfgs* lbfgs, bool* more);
/** Collective. Takes that point's loss and gradient, and says whether it has accepted the point. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_step(lockstep_lbfgs* lbfgs, bool* accepted);
/** Forgets the history. Call it on every rank when the loss becomes another function. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_restart(lockstep_lbfgs* lbfgs);

/** Why `_next` last found nothing more, or LOCKSTEP_LBFGS_RUNNING. */
LOCKSTEP_API lockstep_lbfgs_outcome lockstep_lbfgs_status(const lockstep_lbfgs* lbfgs);
/** At the last accepted point. */
LOCKSTEP_API double lockstep_lbfgs_loss(const lockstep_lbfgs* lbfgs);
LOCKSTEP_API int64_t lockstep_lbfgs_iterations(const lockstep_lbfgs* lbfgs);
LOCKSTEP_API int64_t lockstep_lbfgs_evaluations(const lockstep_lbfgs* lbfgs);

#ifdef __cplusplus
}
#endif

#endif
