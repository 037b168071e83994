// A random order of the numbers below a bound, computed one at a time and never stored.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace lockstep::detail::inline data {

/// SplitMix64's output function: a bijection in which each bit of `x` affects every bit.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// The `index`th of the independent seeds that are derived from `seed`.
constexpr std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t index) {
  constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  return scramble(scramble(seed) + ((index + 1) * golden_ratio));
}

/// A Feistel network permutes the numbers below the next power of two, and is applied again until
/// its result is in range. A resumed run relies on this order, so it must never change.
class Permutation {
 public:
  Permutation(std::int64_t size, std::uint64_t seed) : size_(static_cast<std::uint64_t>(size)) {
    const int bits = std::max(static_cast<int>(std::bit_width(size_ - 1)), fewest_bits);
    low_bits_ = bits / 2;
    low_mask_ = (std::uint64_t{1} << low_bits_) - 1;
    high_mask_ = (std::uint64_t{1} << (bits - low_bits_)) - 1;
    for (std::size_t round = 0; round < keys_.size(); ++round) {
      keys_[round] = derive_seed(seed, round);
    }
  }

  std::int64_t operator()(std::int64_t position) const {
    std::uint64_t value = feistel(static_cast<std::uint64_t>(position));
    while (value >= size_) value = feistel(value);
    return static_cast<std::int64_t>(value);
  }

 private:
  /// With fewer bits, some orders would be more likely than others.
  static constexpr int fewest_bits = 6;

  [[nodiscard]] std::uint64_t feistel(std::uint64_t value) const {
    std::uint64_t low = value & low_mask_;
    std::uint64_t high = value >> low_bits_;
    for (std::size_t round = 0; round < keys_.size(); round += 2) {
      high ^= scramble(low + keys_[round]) & high_mask_;
      low ^= scramble(high + keys_[round + 1]) & low_mask_;
    }
    return (high << low_bits_) | low;
  }

  std::uint64_t size_;
  int low_bits_ = 0;
  std::uint64_t low_mask_ = 0;
  std::uint64_t high_mask_ = 0;
  std::array<std::uint64_t, 8> keys_{};
};

}  // namespace lockstep::detail::inline data
