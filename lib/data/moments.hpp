#pragma once

#include "data/host_data.hpp"

namespace lockstep::detail::inline data {

/// The number of values of each feature, and their means and variances.
struct Moments {
  explicit Moments(std::int64_t features) : mean(features), variance(features) {}

  /// Makes them those of both sets of values.
  void merge(const Moments& other);

  std::int64_t count = 0;
  std::vector<double> mean;
  std::vector<double> variance;
};

/// An f32 or f64 array in host memory, of the shape [samples, features, inner].
struct FeatureArray {
  const void* data;
  DType type;
  std::int64_t samples, features, inner;
};

/// Collective. The moments of all ranks' arrays, whose bits do not depend on how the samples are
/// spread over the ranks. Throws on all ranks if a value is not finite.
Moments moments_over_ranks(TeamState& team, const FeatureArray& array);

}  // namespace lockstep::detail::inline data
