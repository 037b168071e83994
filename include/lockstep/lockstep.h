/* The whole C API, in C99. Each function does what its namesake in the C++ headers does.
 *
 * - A function that acts returns a status. An accessor returns its value; when it fails it returns
 *   -1, NULL or false, and `lockstep_last_status` says so. One that waits, for other ranks or for
 *   a stream, returns a status and has an output argument.
 * - Options start from their `_defaults()` function, which records the size that this header gives
 *   the struct, so that it can grow. A null pointer to options means the defaults.
 * - `_create` leaves a null handle when it fails. `_destroy` takes a null handle, and leaves one.
 *   Handles may be destroyed in any order, as long as it is the same on every rank.
 * - Records that the library returns are its own: read them, and do not copy them by value.
 */
#ifndef LOCKSTEP_LOCKSTEP_H
#define LOCKSTEP_LOCKSTEP_H

#include <lockstep/c/checkpoint_file.h>
#include <lockstep/c/checkpoints.h>
#include <lockstep/c/exchange.h>
#include <lockstep/c/job.h>
#include <lockstep/c/lbfgs.h>
#include <lockstep/c/network.h>
#include <lockstep/c/optimizer.h>
#include <lockstep/c/replica.h>
#include <lockstep/c/samples.h>
#include <lockstep/c/schedule.h>
#include <lockstep/c/team.h>
#include <lockstep/c/types.h>

#endif
