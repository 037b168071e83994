// Labelled samples, held whole in every rank's memory.
#pragma once

#include <cstdint>
#include <vector>

namespace train {

struct Samples {
  std::int64_t features = 0;
  /// One row a sample, in one of these two. A byte stands for itself divided by 255.
  std::vector<std::uint8_t> bytes;
  std::vector<float> floats;
  std::vector<std::int32_t> labels;

  [[nodiscard]] std::int64_t count() const { return static_cast<std::int64_t>(labels.size()); }
};

enum class Split : int { train, test };

struct Dataset {
  Samples train;
  Samples test;  ///< May be empty.
  std::int64_t classes = 0;
  bool transposed = false;  ///< Whether the file had its samples along the last axis.

  const Samples& operator[](Split split) const { return split == Split::train ? train : test; }
};

}  // namespace train
