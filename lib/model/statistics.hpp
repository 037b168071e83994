// The numbers of a step other than its gradients. They live on the device, where kernels read each
// other's results, so that the host never has to wait for them.
#pragma once

#include "device/numbers.hpp"

namespace lockstep::detail::inline model {

/// A view of the f64 numbers that are summed over grains and ranks beside the gradients.
struct StepStatistics {
  static constexpr std::int64_t size_for(std::int64_t tensors) { return 3 + tensors; }
  /// To share a bucket's allreduce, the numbers are encoded in f32. The weight and the loss then
  /// take this many digits each, and the other entries, which are small counts, one.
  static constexpr int exact_entries = 2, digits = 264;
  static constexpr std::int64_t encoded_size_for(std::int64_t tensors) {
    return size_for(tensors) + (std::int64_t{exact_entries} * (digits - 1));
  }

  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& weight() const { return entries[0]; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& loss() const { return entries[1]; }
  /// The number of grains whose weight is not zero.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& grains() const { return entries[2]; }
  /// How many ranks said that they had a gradient for this tensor.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& ranks_with_gradient(std::int64_t tensor) const {
    return entries[3 + tensor];
  }

  double* entries;
};

/// What lasts from step to step.
struct StepHistory {
  float loss_scale = 1;  ///< It is first, since a network's compiled kernels need it aligned.
  std::int64_t steps = 0;
  std::int64_t skipped = 0;
  std::int64_t skipped_in_a_row = 0;
  std::int64_t good_at_this_scale = 0;
  double loss_slot = 0;
};

/// How sums become gradients, once the statistics have been reduced.
struct Scaling {
  StepStatistics statistics;
  StepHistory* history;
  bool mean;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE double divisor() const {
    return mean ? statistics.weight() : 1;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double unscale() const {
    return divisor() == 0 ? 0 : 1 / (divisor() * history->loss_scale);
  }
};

}  // namespace lockstep::detail::inline model
