// Kernels on a replica's dense gradients. Each job is one block.
#pragma once

#include "device/kernel.hpp"
#include "model/block.hpp"
#include "model/statistics.hpp"

namespace lockstep::detail::inline reduce {

inline constexpr int any_owner = -1;

/// Calls `rule(gradient, sum)` on each element of a staged block.
template <class ThreadGroup, class Rule>
LOCKSTEP_HOST_DEVICE void map_staged(const ThreadGroup& threads, const Block block, Rule rule) {
  if (!block.staged()) return;
  with_float_type(block.type, [&]<class T>() {
    threads.map(block.count, rule, as<T>(block.gradient), as<Wide<T>>(block.sum));
  });
}

/// Adds a grain's staged gradients, times `factor`, into the sums, and zeroes them.
struct AccumulateStaged {
  static constexpr int spread = 8;
  const Block* blocks;
  double factor;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Block block = blocks[job];
    if (factor == 0) {
      // The mean of no samples may well be a NaN.
      return map_staged(threads, block,
                        []<class T, class W>(T& gradient, W&) { gradient = T(0.0F); });
    }
    map_staged(threads, block, [scale = factor]<class T, class W>(T& gradient, W& sum) {
      sum += static_cast<W>(scale) * widen(gradient);
      gradient = T(0.0F);
    });
  }
};
LOCKSTEP_KERNEL(AccumulateStaged);

/// Shows the caller the reduced gradients of staged blocks.
struct ExposeSums {
  static constexpr int spread = 8;
  const Block* blocks;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    map_staged(threads, blocks[job],
               []<class T, class W>(T& gradient, W& sum) { gradient = T(sum); });
  }
};
LOCKSTEP_KERNEL(ExposeSums);

/// Takes exposed gradients back. An element that the caller left alone keeps its full precision.
struct TakeBackSums {
  static constexpr int spread = 8;
  const Block* blocks;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    map_staged(threads, blocks[job], []<class T, class W>(T& gradient, W& sum) {
      sum = widen(gradient) == widen(T(sum)) ? sum : widen(gradient);
      gradient = T(0.0F);
    });
  }
};
LOCKSTEP_KERNEL(TakeBackSums);

struct ClearGradients {
  static constexpr int spread = 4;
  const Block* blocks;
  int except_owner = any_owner;  ///< If it is a rank, that rank's blocks are left alone.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Block block = blocks[job];
    if (block.owner == except_owner) return;
    with_wide_type(block.type,
                   [&]<class W>() { set_to_zero(threads, block.count, as<W>(block.sum)); });
    if (!block.staged()) return;
    with_float_type(block.type,
                    [&]<class T>() { set_to_zero(threads, block.count, as<T>(block.gradient)); });
  }
};
LOCKSTEP_KERNEL(ClearGradients);

/// The sum of the squares of reduced values, which it may then unscale while they are in cache.
/// No f32 square overflows f64, so the result is finite exactly when all the values are.
template <class ThreadGroup, class W>
LOCKSTEP_HOST_DEVICE double squared_norm(const ThreadGroup& threads, std::int64_t count, W* sums,
                                         const Scaling& scaling, bool unscales) {
  const auto square = [](double value) { return value * value; };
  const double result = threads.sum(count, square, as_const<W>(sums));
  if (const W factor = unscales ? static_cast<W>(scaling.unscale()) : 1; factor != 1) {
    threads.map(count, [factor](W& sum) { sum *= factor; }, sums);
  }
  return result;
}

/// The squared norm of each block. One that is frozen or has another owner counts as zero.
struct BlockNorms {
  const Block* blocks;
  double* squares;
  const bool* frozen;
  int owner;
  Scaling scaling;
  bool unscales;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Block block = blocks[job];
    double square = 0;
    if (!frozen[block.tensor] && (owner == any_owner || owner == block.owner)) {
      with_wide_type(block.type, [&]<class W>() {
        square = squared_norm(threads, block.count, as<W>(block.sum), scaling, unscales);
      });
    }
    if (threads.leads()) squares[job] = square;
  }
};
LOCKSTEP_KERNEL(BlockNorms);

}  // namespace lockstep::detail::inline reduce
