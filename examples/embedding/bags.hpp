// The model: a sample is a bag of items, and its prediction is the sum of their rows. The target is
// the same sum over a hidden table. Both come from a hash, so that no data set is needed.
#pragma once

#include <cstdint>

namespace embedding {

inline constexpr int bag_size = 4;
inline constexpr int width = 128;

/// SplitMix64's output function.
constexpr std::uint64_t hash(std::int64_t key) {
  std::uint64_t bits = static_cast<std::uint64_t>(key + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// One rank's share of a batch. The pointers are to the team's device.
struct Bags {
  const float* table;
  std::int64_t rows;
  std::int64_t first_sample;
  std::int64_t samples;
  std::int64_t* items;  ///< Out: [samples, bag_size].
  float* gradients;     ///< Out: [samples, bag_size, width].
  double* loss;         ///< Added to.

  /// As with words, a few items are common and most are rare. The common ones are the last rows.
  [[nodiscard]] constexpr std::int64_t item(std::int64_t sample, int place) const {
    const std::uint64_t bits = hash((first_sample + sample) * bag_size + place);
    const auto rarity = static_cast<std::int64_t>((bits >> 32) >> (bits % 32));
    return rows - 1 - rarity % rows;
  }

  /// The forward and backward pass of one output, counted over [samples, width]. Returns its loss.
  [[nodiscard]] constexpr double backward(std::int64_t output) const {
    const std::int64_t sample = output / width;
    const std::int64_t column = output % width;
    float error = 0;
    for (int place = 0; place < bag_size; ++place) {
      const std::int64_t element = item(sample, place) * width + column;
      error += table[element] - (hash(element) % 2 == 0 ? 0.125F : -0.125F);
    }
    for (int place = 0; place < bag_size; ++place) {
      gradients[(sample * bag_size + place) * width + column] = error;
      if (column == 0) items[sample * bag_size + place] = item(sample, place);
    }
    return 0.5 * error * error;
  }
};

inline void backward_on_cpu(const Bags& bags) {
  for (std::int64_t i = 0; i < bags.samples * width; ++i) *bags.loss += bags.backward(i);
}

/// On the default stream.
void backward_on_gpu(const Bags& bags);

}  // namespace embedding
