// For the optimizers that do not work on the sums where they lie.
#pragma once

#include "reduce/sums.hpp"
#include "step/verdict_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// A block, and its place in an array of the wide type.
struct PlacedBlock {
  Block block;
  std::int64_t offset;  ///< In bytes.
};

/// Turns sums into gradients, in another array, and clears them. One block a job. The gradient is
/// zero in a skipped step, and for a tensor that has none.
struct TakeGradients {
  static constexpr int spread = 8, chunk = blocks_a_chunk;
  const PlacedBlock* blocks;
  std::byte* to;
  Sums sums;
  bool unscaled;  ///< Whether the sums have been unscaled already.
  const Verdict* verdict;
  const bool* used;
  const double* max_norm = nullptr;  ///< To clip by, if any.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Block block = blocks[job].block;
    const Addend sum = sums.of(block);
    const bool counts = verdict->applies && used[block.tensor];
    const double clip = max_norm == nullptr ? 1 : verdict->clip_factor(*max_norm);
    with_float_type(sum.type, [&]<class T>() {
      using W = Wide<T>;
      const auto rule = [weight = Weight<W>(counts ? sum.factor : 0),
                         unscale = W(unscaled || !counts ? 1 : verdict->unscale),
                         clip = W(counts ? clip : 1)](const T& in, W& out) {
        out = weight(in) * unscale * clip;
      };
      consume(threads, block.count, rule, as<T>(sum.data), sum.clears,
              write_only<W>(to + blocks[job].offset));
    });
  }
};
LOCKSTEP_KERNEL(TakeGradients);

}  // namespace lockstep::detail::inline optimizer
