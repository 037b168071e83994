// A ReLU network with softmax cross-entropy, on the team's device.
#pragma once

#include <lockstep/optimizer.hpp>

#include <memory>
#include <span>

#include "dataset.hpp"

namespace train {

namespace ls = lockstep;

struct NetworkOptions {
  std::vector<std::int64_t> hidden = {512, 256};
  /// The type of parameters and activations. Gradients and sums are always f32.
  ls::DType precision = ls::f32;
  std::int64_t batch = 256;         ///< The sampler's `batch`.
  std::int64_t grain = 0;           ///< The sampler's `grain`.
  bool graph = true;                ///< Lets the GPU replay its steps from a CUDA graph.
  ls::ReplicaOptions replica = {};  ///< The network supplies `stream`.
};

/// Sums over some samples.
struct Score {
  double loss = 0;
  double correct = 0;
};

class Network {
 public:
  /// The most samples that `score` takes.
  static constexpr std::int64_t score_rows = 256;

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  /// Its tensors are fc1.weight [out, in], fc1.bias, fc2.weight and so on. They start at zero.
  virtual ls::Replica& model() = 0;
  /// Collective. Learns from this rank's grains of the training set, always with one optimizer.
  /// `full` is the same on every rank, and promises that the batch has `NetworkOptions::batch`
  /// samples. It may return before the GPU has finished.
  virtual void step(const std::vector<ls::Grain>& grains, ls::Optimizer& optimizer, bool full) = 0;
  virtual Score score(Split split, std::span<const std::int64_t> samples) = 0;
};

/// Collective. `team` and `data` must outlive the network.
std::unique_ptr<Network> make_network(ls::Team& team, const Dataset& data,
                                      const NetworkOptions& options);

/// Collective. Gives every rank the same random parameters, which depend on `seed` alone.
void initialise(ls::Team& team, ls::Replica& model, std::uint64_t seed);

}  // namespace train
