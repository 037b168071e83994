// Random input that any rank can recompute, so that results can be checked.
#pragma once

#include <vector>

#include "device.hpp"

namespace lockstep::bench {

/// An endless sequence of floats in [-1, 1). One period is kept on the device, so that refilling
/// an input between rounds costs no more than a copy.
class Noise {
 public:
  /// A prime, so that no misplaced page, slice or bucket lands on its own values.
  static constexpr std::int64_t period = 1'048'573;

  Noise(Device& device, int seed);

  /// Writes or adds `count` elements of the sequence, from `first` on, in stream order.
  void fill(float* to, std::int64_t count, std::int64_t first = 0) const;
  void add(float* to, std::int64_t count, std::int64_t first = 0) const;

  static float at(int seed, std::int64_t index);
  /// The mean of element `index` over the seeds from 0 to `seeds` - 1.
  static double mean(int seeds, std::int64_t index);

 private:
  Device& device_;
  std::shared_ptr<float> values_;
};

/// What element `index` should be.
using Expected = std::function<double(std::int64_t index)>;

/// Compares both ends of an array, and `samples` elements between. `scale` is their usual size.
bool matches(Device& device, const float* data, std::int64_t count, const Expected& expected,
             std::int64_t samples = 256, double scale = 1);

}  // namespace lockstep::bench
