// What the CPU's and the GPU's networks have in common.
#pragma once

#include "network.hpp"

namespace train {

struct Layer {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  ls::TensorId weight = 0;
  ls::TensorId bias = 0;
};

/// The sizes from which a network allocates, once.
struct Plan {
  std::vector<Layer> layers;
  std::vector<ls::Tensor> tensors;
  std::int64_t grain_rows = 0;  ///< The most samples in a grain.
  std::int64_t grains = 0;      ///< The most grains that a rank has in a step.
  std::int64_t rows = 0;        ///< The most samples in a forward pass.
};

std::unique_ptr<Network> make_cpu_network(ls::Team& team, const Dataset& data, const Plan& plan,
                                          const NetworkOptions& options);
std::unique_ptr<Network> make_cuda_network(ls::Team& team, const Dataset& data, const Plan& plan,
                                           const NetworkOptions& options);

}  // namespace train
