#pragma once

#include "model/drift_kernels.hpp"
#include "model/model.hpp"

namespace lockstep::detail::inline model {

/// Finds replicas that differ, by hashing the parameters and tables where they are.
class DriftCheck {
 public:
  /// Collective.
  explicit DriftCheck(const Model& model);

  /// Collective, in a call that has been entered. Waits for the replica's stream.
  void run();

 private:
  const Model& model_;
  DeviceArray<Fingerprint::Chunk> chunks_;
  std::vector<TensorId> tensor_of_chunk_;
  Memory hashes_;
};

}  // namespace lockstep::detail::inline model
