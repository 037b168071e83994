#pragma once

#include "optimizer/given_gradient_kernels.hpp"
#include "step/judge.hpp"

namespace lockstep::detail::inline optimizer {

/// One tensor's reduced gradient, on the team's device.
struct GivenGradient {
  TensorId id;
  /// A parameter's has its gradient type, and is only read. A table's has a row of the wide type
  /// for each of `rows`, and is left zero.
  void* values;
  const std::int64_t* rows = nullptr;  ///< Distinct, and in range.
  std::int64_t row_count = 0;
};

/// Takes the place of the reduction and the verdict, where the caller has had the reduced gradients
/// and may have changed or replaced them, as PyTorch's loops do. They are the same on every rank,
/// so none is sent, and the replica's own results stay as they are.
class GivenGradients {
 public:
  /// Collective.
  GivenGradients(const Model& model, const Tables& tables, bool sharded);

  /// Collective if sharded. The tensors that are not listed, or are frozen, are left alone.
  DeviceVerdict judge(std::span<const GivenGradient> gradients);
  /// Where the update finds the dense ones.
  [[nodiscard]] Reduced reduced() const {
    return {norms_.data(), {.handed = addresses_.data()}, {true, true}};
  }

 private:
  void publish(std::span<const GivenGradient> gradients);
  void take_norms_of_blocks();
  void take_norm_of_rows(const GivenGradient& table, double* square);

  const Model& model_;
  Goal goal_;
  SquaredNorms norms_;
  DeviceArray<void*> addresses_;
  /// Whether each tensor has a gradient, and then the opposite for each.
  DeviceArray<bool> flags_;
  std::vector<void*> host_addresses_;
  std::vector<std::uint8_t> host_flags_;
  DeviceArray<double> row_squares_;
  DeviceArray<Verdict> verdict_;
};

}  // namespace lockstep::detail::inline optimizer
