// A reduce-scatter whose order of additions is the caller's: ranks send each other slices of their
// terms, which meet in the plan's junctions and end at each slice's owner.
#pragma once

#include "device/kernels.hpp"
#include "reduce/sum_tree.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail {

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
  /// Appends the additions, at `place`, that enter the last term of `run`, which is in `home`.
  /// With `more` terms to come, they leave `home` zero.
  void carry(Run run, void* place, bool more, std::vector<Addition>& additions) const;
};

struct SliceSum {
  /// Enough scratch memory for any plan of that many ranks, and about `wanted` bytes if that is
  /// more.
  static std::int64_t scratch_bytes(int ranks, int fan_in, std::int64_t wanted);

  /// Collective. Leaves the sum in this rank's slices, and may change its partial sums anywhere.
  /// `slices` are ranges of `sums.home`, sorted by the ranks that own them. `junctions` are the
  /// plan's, less any first ones that the caller has seen to.
  Task run(const SumPlan& plan, std::span<const Junction> junctions, const PartialSums& sums,
           Ranges slices, DType type, Stream stream) const;

  Transport& transport;
  Kernels& kernels;
  std::span<std::byte> scratch;  ///< As large on every rank.
  int rank;
};

/// Cuts an array into a slice for each rank, leaving out the empty ones.
std::vector<Range> even_slices(Range whole, DType type, int ranks);

/// The slices that one rank owns, out of a list sorted by rank.
Ranges slices_of(Ranges slices, int rank);

}  // namespace lockstep::detail
