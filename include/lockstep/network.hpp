#pragma once

#include <lockstep/array_view.hpp>
#include <lockstep/replica.hpp>

namespace lockstep {

/// A replica that has the tensors of a PyTorch module, and runs its passes. No Python is involved.
///
/// The passes are not collective. They read arrays on the team's device in place, and copy others.
/// They are ordered on the replica's stream, and wait for it only if an array is in host memory.
/// An array of the wrong type or shape throws. After a failed `backward` that the grain has not
/// repeated with success, the step throws the same on every rank.
class LOCKSTEP_API Network : public Replica {
 public:
  /// Loads a package from `lockstep.torch.export`, or a TorchScript file, with its weights. A
  /// package has its loss. A TorchScript file needs one for `backward`: "mse", "l1", or the path of
  /// a TorchScript file that maps the outputs and then the targets to a mean. The options `grain`
  /// and `overlap` are ignored: a grain's loss is a mean, and its gradients all come at once.
  /// Collective, between steps; waits for the ranks, the stream and the disk;
  /// fails on all: invalid_argument, mismatch, io, corrupt, unsupported, out_of_memory.
  Network(Team& team, const std::string& path, const ReplicaOptions& options = {},
          const std::string& loss = "")
      : Network(team, path, detail::sized(options), loss) {}

  /// Writes the module's outputs, in evaluation mode and with the current weights.
  /// Local; waits for the stream if an array is in host memory;
  /// fails here: invalid_argument, invalid_state.
  void forward(const ArrayViews& inputs, const ArrayViews& outputs);
  /// Adds the loss and its gradient, in training mode, to the current grain. Dropout follows the
  /// grain's seed.
  /// Local; waits for the stream if an array is in host memory;
  /// fails here: invalid_argument, invalid_state.
  void backward(const ArrayViews& inputs, const ArrayViews& targets);
  /// The adjoint of `forward`. Given the gradient of the caller's loss by each output, it adds that
  /// by the parameters to the current grain, and writes that by each input if there are arrays for
  /// them. The caller gives the loss itself to `add_loss`.
  /// Local; waits for the stream if an array is in host memory;
  /// fails here: invalid_argument, invalid_state.
  void backward_from(const ArrayViews& inputs, const ArrayViews& output_gradients,
                     const ArrayViews& input_gradients = {});

 private:
  Network(Team& team, const std::string& path, detail::Sized<ReplicaOptions> options,
          const std::string& loss);
};

}  // namespace lockstep
