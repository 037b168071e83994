// A reduce-scatter whose order of additions is the caller's. Ranks send each other slices of their
// terms, which are added up in the nodes of the plan's tree and end at each slice's owner.
#pragma once

#include "device/launcher.hpp"
#include "reduce/ordered/sum_tree.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail::inline reduce {

/// A rank's partial sums: arrays of one layout.
struct PartialSums {
  /// The last of them, which is where the result goes.
  std::byte* home = nullptr;
  /// The others, by slot.
  std::vector<std::byte*> slots;

  /// The counterpart in `slot` of a place in `home`.
  [[nodiscard]] void* in_slot(int slot, const void* place) const {
    return slots[slot] + (static_cast<const std::byte*>(place) - home);
  }
  /// The term with which `run` ends is in `home`. Returns the additions, at `place`, that add into
  /// it the earlier partial sums that it completes.
  [[nodiscard]] std::vector<Addition> merge_last(Run run, void* place) const;
  /// The same, and then those that move the result to its slot and leave `home` zero for the next
  /// term.
  [[nodiscard]] std::vector<Addition> merge_and_store(Run run, void* place) const;
};

struct OrderedReduceScatter {
  /// Enough scratch memory for any plan of that many ranks, and about `wanted` bytes if that is
  /// more.
  static std::int64_t scratch_bytes(int ranks, int fan_in, std::int64_t wanted);

  /// Collective. Leaves the sum in this rank's slices, and may change its partial sums anywhere.
  /// `slices` are ranges of `sums.home`, sorted by the ranks that own them. `nodes` are the
  /// plan's, less any first ones that the caller has seen to.
  Task run(const SumPlan& plan, std::span<const TreeNode> nodes, const PartialSums& sums,
           Ranges slices, DType type, Stream stream) const;

  Transport& transport;
  Launcher& kernels;
  std::span<std::byte> scratch;  ///< As large on every rank.
  int rank;
};

}  // namespace lockstep::detail::inline reduce
