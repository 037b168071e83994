// Kernels on a replica's dense gradients. Each job is one block.
#pragma once

#include "device/kernels/ledger.hpp"

namespace lockstep::detail {

/// Up to `block_elements` consecutive elements of one parameter.
struct Block {
  void* gradient;  ///< What the caller adds to.
  void* sum;       ///< What is reduced, in the wide type: the gradient itself, unless it is staged.
  int count;
  int tensor;
  int owner;   ///< The rank that sums it, where ranks take slices, and that has its shard.
  DType type;  ///< Of the gradient.

  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool staged() const { return gradient != sum; }
};

inline constexpr int any_owner = -1;

/// Calls `rule(gradient, sum)` on each element of a staged block.
template <class Crew, class Rule>
LOCKSTEP_HOST_DEVICE void map_staged(const Crew& crew, const Block block, Rule rule) {
  if (!block.staged()) return;
  with_float_type(block.type, [&]<class T>() {
    crew.map(block.count, rule, as<T>(block.gradient), as<Wide<T>>(block.sum));
  });
}

/// Moves a grain's staged gradients into the sums.
struct Fold {
  static constexpr int spread = 8;
  const Block* blocks;
  double factor;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Block block = blocks[job];
    if (factor == 0) {
      // The mean of no samples may well be a NaN.
      return map_staged(crew, block, []<class T, class W>(T& gradient, W&) { gradient = T(0.0F); });
    }
    map_staged(crew, block, [scale = factor]<class T, class W>(T& gradient, W& sum) {
      sum += static_cast<W>(scale) * widen(gradient);
      gradient = T(0.0F);
    });
  }
};

/// Shows the caller the reduced gradients of staged blocks.
struct Expose {
  static constexpr int spread = 8;
  const Block* blocks;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    map_staged(crew, blocks[job], []<class T, class W>(T& gradient, W& sum) { gradient = T(sum); });
  }
};

/// Takes exposed gradients back. An element that the caller left alone keeps its full precision.
struct Withdraw {
  static constexpr int spread = 8;
  const Block* blocks;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    map_staged(crew, blocks[job], []<class T, class W>(T& gradient, W& sum) {
      sum = widen(gradient) == widen(T(sum)) ? sum : widen(gradient);
      gradient = T(0.0F);
    });
  }
};

struct Clear {
  static constexpr int spread = 4;
  const Block* blocks;
  int except_owner = any_owner;  ///< If it is a rank, that rank's blocks are left alone.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Block block = blocks[job];
    if (block.owner == except_owner) return;
    with_wide_type(block.type,
                   [&]<class W>() { set_to_zero(crew, block.count, as<W>(block.sum)); });
    if (!block.staged()) return;
    with_float_type(block.type,
                    [&]<class T>() { set_to_zero(crew, block.count, as<T>(block.gradient)); });
  }
};

/// The sum of the squares of reduced values, which it may then unscale while they are in cache.
/// No f32 square overflows f64, so the result is finite exactly when all the values are.
template <class Crew, class W>
LOCKSTEP_HOST_DEVICE double measure(const Crew& crew, std::int64_t count, W* sums,
                                    const Scaling& scaling, bool unscales) {
  const auto square = [](double value) { return value * value; };
  const double result = crew.sum(count, square, as_const<W>(sums));
  if (const W factor = unscales ? static_cast<W>(scaling.unscale()) : 1; factor != 1) {
    crew.map(count, [factor](W& sum) { sum *= factor; }, sums);
  }
  return result;
}

/// Measures each block; one that is frozen or has another owner counts as zero.
struct Measure {
  const Block* blocks;
  double* squares;
  const bool* frozen;
  int owner;
  Scaling scaling;
  bool unscales;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Block block = blocks[job];
    double square = 0;
    if (!frozen[block.tensor] && (owner == any_owner || owner == block.owner)) {
      with_wide_type(block.type, [&]<class W>() {
        square = measure(crew, block.count, as<W>(block.sum), scaling, unscales);
      });
    }
    if (crew.leads()) squares[job] = square;
  }
};

}  // namespace lockstep::detail
