// A model whose every number is known, for the doctor's trials.
#pragma once

#include <lockstep/replica.hpp>
#include <vector>

namespace lockstep::tools {

/// Equal f32 parameters, enough of them that buckets are cut as in a real network.
struct TestModel {
  static constexpr int tensors = 16;

  explicit TestModel(std::int64_t model_bytes);

  [[nodiscard]] std::vector<Tensor> parameters() const;
  [[nodiscard]] std::int64_t tensor_bytes() const { return elements * size_of(f32); }

  /// Whether a tensor on the team's device has exactly the first of these values.
  [[nodiscard]] bool holds(Team& team, const void* tensor, const float* expected) const;

  std::int64_t elements;  ///< Of each tensor.
};

/// Collective. The ranks on which `condition` is true, in order.
std::vector<int> ranks_where(Team& team, bool condition);

}  // namespace lockstep::tools
