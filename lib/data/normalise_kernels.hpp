#pragma once

#include "device/kernel.hpp"

namespace lockstep::detail::inline data {

enum class Rescaling { normalise, denormalise };

/// Shifts and scales each feature of an array of the shape [samples, features, inner], in place.
struct RescaleFeatures {
  static constexpr int chunk = blocks_a_chunk;
  void* values;
  DType type;
  std::int64_t count, features, inner;
  const double* means_and_scales;  ///< A mean for each feature, and then a scale for each.
  Rescaling direction;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count);
    threads.each(part.count, [&](std::int64_t i) {
      const std::int64_t at = part.first + i;
      type == f32 ? rescale(as<float>(values)[at], at) : rescale(as<double>(values)[at], at);
    });
  }

  template <class T>
  LOCKSTEP_HOST_DEVICE void rescale(T& value, std::int64_t at) const {
    const std::int64_t feature = at / inner % features;
    const double mean = means_and_scales[feature];
    const double scale = means_and_scales[features + feature];
    value = static_cast<T>(direction == Rescaling::normalise ? (value - mean) / scale
                                                             : (value * scale) + mean);
  }
};
LOCKSTEP_KERNEL(RescaleFeatures);

}  // namespace lockstep::detail::inline data
