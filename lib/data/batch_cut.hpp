// How a global batch is divided among the ranks, and into grains.
#pragma once

#include <lockstep/types.hpp>

#include <algorithm>
#include <span>

#include "base/shape.hpp"
#include "data/permutation.hpp"

namespace lockstep::detail::inline data {

struct Share {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// A rank's part of `total` items. The remainder goes to the lowest ranks, one each.
inline Share share_of(std::int64_t total, int rank, int ranks) {
  const std::int64_t each = total / ranks;
  const std::int64_t spare = total % ranks;
  return {(each * rank) + std::min<std::int64_t>(rank, spare), each + (rank < spare ? 1 : 0)};
}

/// The rank whose share has that item.
inline int owner_of(std::int64_t item, std::int64_t total, int ranks) {
  const std::int64_t each = total / ranks;
  const std::int64_t spare = total % ranks;
  return static_cast<int>(item < spare * (each + 1) ? item / (each + 1) : (item - spare) / each);
}

struct BatchCut {
  std::int64_t size;
  std::int64_t grain;  ///< 0 gives each rank one grain.
  int ranks;

  [[nodiscard]] Share samples_of(int rank) const {
    if (grain == 0) return share_of(size, rank, ranks);
    const Share grains = share_of(divide_up(size, grain), rank, ranks);
    const std::int64_t first = std::min(grains.first * grain, size);
    return {first, std::min(grains.count * grain, size - first)};
  }

  /// Replaces `grains` with those of `rank`, whose samples are `indices`.
  void make_grains(int rank, std::span<const std::int64_t> indices, std::uint64_t step_seed,
                   std::vector<Grain>& grains) const {
    const Share mine = samples_of(rank);
    const std::int64_t length = grain == 0 ? mine.count : grain;
    std::int64_t index = grain == 0 ? rank : mine.first / grain;
    grains.clear();
    for (std::int64_t offset = 0; offset < mine.count; offset += length, ++index) {
      const std::int64_t count = std::min(length, mine.count - offset);
      grains.push_back({.index = index,
                        .weight = static_cast<double>(count),
                        .last = offset + count == mine.count,
                        .seed = derive_seed(step_seed, index),
                        .samples = indices.data() + offset,
                        .count = count});
    }
  }
};

}  // namespace lockstep::detail::inline data
