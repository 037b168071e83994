/* A PyTorch module as a replica. */
#ifndef LOCKSTEP_C_NETWORK_H
#define LOCKSTEP_C_NETWORK_H

#include <lockstep/c/replica.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Loads a package from `lockstep.torch.export`, or a TorchScript file, with its weights. A
 *  package has its loss, so `loss` is null. A TorchScript file needs one for `_backward`: "mse",
 *  "l1", or the path of a TorchScript file. The options `grain` and `overlap` are ignored. The
 *  result is a replica like any other, which `lockstep_replica_destroy` ends.
 *  Collective, between steps; waits for the ranks, the stream and the disk;
 *  fails on all: invalid_argument, mismatch, io, corrupt, unsupported, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_network_create(lockstep_team* team, const char* path,
                                                     const lockstep_replica_options* options,
                                                     const char* loss, lockstep_replica** network);

/* The passes are not collective. They read arrays on the team's device in place, and copy others.
 * They are ordered on the replica's stream, and wait for it only if an array is in host memory.
 * After a failed backward pass that the grain has not repeated with success, the step fails on
 * every rank. */

/** Writes the module's outputs, in evaluation mode and with the current weights.
 *  Local; waits for the stream if an array is in host memory;
 *  fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_network_forward(lockstep_replica* network,
                                                      const lockstep_array_view* inputs,
                                                      int input_count,
                                                      const lockstep_array_view* outputs,
                                                      int output_count);
/** Adds the loss and its gradient, in training mode, to the current grain.
 *  Local; waits for the stream if an array is in host memory;
 *  fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_network_backward(lockstep_replica* network,
                                                       const lockstep_array_view* inputs,
                                                       int input_count,
                                                       const lockstep_array_view* targets,
                                                       int target_count);
/** The adjoint of `_forward`. Given the gradient of the caller's loss by each output, it adds
 *  that by the parameters to the current grain. It writes that by each input, unless there are
 *  no arrays for them.
 *  Local; waits for the stream if an array is in host memory;
 *  fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_network_backward_from(
    lockstep_replica* network, const lockstep_array_view* inputs, int input_count,
    const lockstep_array_view* output_gradients, int output_count,
    const lockstep_array_view* input_gradients, int input_gradient_count);

#ifdef __cplusplus
}
#endif

#endif
