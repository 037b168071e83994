/* L-BFGS by reverse communication: evaluate each point that `_next` gives, and then call `_step`.
 */
#ifndef LOCKSTEP_C_LBFGS_H
#define LOCKSTEP_C_LBFGS_H

#include <lockstep/c/replica.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Minimises a replica's loss by L-BFGS. */
typedef struct lockstep_lbfgs lockstep_lbfgs;

/** The tolerances and their defaults are those of SciPy's L-BFGS-B. */
typedef struct lockstep_lbfgs_options {
  size_t size;               /**< Set by the function that makes the struct. */
  int64_t history;           /**< How many past moves shape the next one. */
  double gradient_tolerance; /**< Of the largest element of the projected gradient. */
  double loss_tolerance;     /**< Of an iteration's decrease, divided by max(loss, 1). */
  double first_move;         /**< The L2 length of the first trial. */
  int64_t max_trials;        /**< Evaluations in one line search. */
} lockstep_lbfgs_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_lbfgs_options lockstep_lbfgs_defaults(void) {
  const lockstep_lbfgs_options options = {sizeof options, 10, 1e-5, 2.220446049250313e-9, 1, 20};
  return options;
}

/** Whether L-BFGS has ended, and why. */
typedef int lockstep_lbfgs_outcome;
enum {
  LOCKSTEP_LBFGS_RUNNING,
  LOCKSTEP_LBFGS_SMALL_GRADIENT,
  LOCKSTEP_LBFGS_SMALL_DECREASE,
  LOCKSTEP_LBFGS_STALLED
};
/** The name of a status of L-BFGS, such as "stalled".
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const char* lockstep_lbfgs_status_name(lockstep_lbfgs_outcome status);

/** It takes the place of an optimizer.
 *  Collective, between steps; waits for the ranks and the stream;
 *  fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_create(lockstep_replica* model,
                                                   const lockstep_lbfgs_options* options,
                                                   lockstep_lbfgs** lbfgs);
/** Ends the minimiser.
 *  Collective; waits for the ranks only if the team ends with it; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_destroy(lockstep_lbfgs** lbfgs);

/** Keeps every element of a parameter between two numbers, which may be infinite.
 *  Collective, between steps; waits for the ranks;
 *  fails on all: invalid_argument, invalid_state, mismatch. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_set_bounds(lockstep_lbfgs* lbfgs, int id, double lower,
                                                       double upper);
/** The same with two arrays of the parameter's type and size, in host or device memory.
 *  Collective, between steps; waits for the ranks and the stream;
 *  fails on all: invalid_argument, invalid_state, mismatch. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_set_element_bounds(lockstep_lbfgs* lbfgs, int id,
                                                               const void* lower, const void* upper,
                                                               int64_t count, lockstep_dtype type);

/** Puts the next point to evaluate into the parameters. Once it is done, it puts the best point
 *  there, and `more` is false.
 *  Collective, between steps; waits for the ranks and the stream; fails on all: invalid_state. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_next(lockstep_lbfgs* lbfgs, bool* more);
/** Takes that point's loss and gradient, and says whether it has accepted the point.
 *  Collective; waits for the ranks and the stream; fails on all: invalid_state, not_finite;
 *  fails here: unsupported. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_step(lockstep_lbfgs* lbfgs, bool* accepted);
/** Forgets the history. Call it on every rank when the loss becomes another function.
 *  Local; no wait; no errors. */
LOCKSTEP_API lockstep_status lockstep_lbfgs_restart(lockstep_lbfgs* lbfgs);

/** Why `_next` last found nothing more, or LOCKSTEP_LBFGS_RUNNING. Local; no wait; no errors. */
LOCKSTEP_API lockstep_lbfgs_outcome lockstep_lbfgs_status(const lockstep_lbfgs* lbfgs);
/** The loss at the last accepted point. Local; no wait; no errors. */
LOCKSTEP_API double lockstep_lbfgs_loss(const lockstep_lbfgs* lbfgs);
/** The points that have been accepted, after the first. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_lbfgs_iterations(const lockstep_lbfgs* lbfgs);
/** The points that have been evaluated. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_lbfgs_evaluations(const lockstep_lbfgs* lbfgs);

#ifdef __cplusplus
}
#endif

#endif
