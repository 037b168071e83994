#pragma once

#include "model/model.hpp"
#include "reduce/ordered/reduce_scatter.hpp"
#include "reduce/sums.hpp"

namespace lockstep::detail::inline reduce {

/// The wide arrays of a replica's reduction. A team of several ranks takes the one for the results
/// at set-up, and again when its sharding changes. The others come with the first step that needs
/// them.
///
/// A staged bucket is added up in a wide array. If every rank needs the result, that is its part of
/// an array for the whole model. Otherwise it is a window, which the buckets take in turn, and only
/// what is needed is kept. Partial sums hold a rank's earlier grains.
class SumMemory {
 public:
  explicit SumMemory(const Model& model);

  /// Collective, between steps. Takes what will hold the results, and frees what no longer does.
  void arrange(bool sharded);
  /// Makes `arrange` keep what it no longer needs, because a captured graph may still use it.
  void never_free() { frees_ = false; }
  /// Takes what `operands` needs, unless it has already.
  void reserve_operands();

  /// Where the ranks add up a bucket.
  [[nodiscard]] Sums operands(const Bucket& bucket) const;
  [[nodiscard]] Ranges ranges(const Bucket& bucket) const { return places_[bucket.index].ranges; }
  /// The same, by the ranks that own them, in ascending order.
  [[nodiscard]] Ranges slices(const Bucket& bucket) const { return places_[bucket.index].slices; }
  /// Saves the sum of a bucket before the next one takes the window.
  void keep(const Bucket& bucket, Stream stream) const;

  /// Where the reduced sums are.
  [[nodiscard]] Sums results() const;
  /// The rank whose staged blocks `results` has, or `any_owner` if it has all.
  [[nodiscard]] int keeper() const;
  /// Whether the node's ranks can address each other's results, if they need to.
  [[nodiscard]] bool results_shared() const { return kept_ != Kept::all || results_.shared; }

  /// The partial sum in a slot, which is at most one past those used so far.
  [[nodiscard]] std::byte* slot(int number);
  /// A bucket's part of the partial sums, with its operands as the last of them.
  [[nodiscard]] PartialSums partial_sums(const Bucket& bucket) const;
  /// Collective. Moves the first `count` slots to memory that the node's ranks can address. Where
  /// there is too little of that, `shared_slots` stays below `count` on every rank.
  Task share_slots(int count);
  [[nodiscard]] int shared_slots() const;

 private:
  /// What is kept of the sums of staged blocks.
  enum class Kept {
    nothing,  ///< There are none, or they are rounded into the gradients.
    shard,
    all,
  };
  struct Places {
    std::vector<Range> ranges, slices;
  };

  [[nodiscard]] Kept choose(bool sharded) const;
  /// Whether the whole array also serves as slot 0, which is then the only one.
  [[nodiscard]] bool results_are_slot() const;
  [[nodiscard]] std::int64_t slot_bytes() const;
  [[nodiscard]] std::string_view slot_purpose() const;
  void place(const Bucket& bucket, Layout::Array array);

  const Model& model_;
  const Layout& layout_;
  Kept kept_ = Kept::nothing;
  Allocation results_;
  Memory window_;
  bool has_operands_ = false;
  std::vector<Places> places_;  ///< For each bucket, and for the statistics.
  std::vector<Allocation> slots_;
  bool frees_ = true;
  std::vector<Memory> retired_;
};

}  // namespace lockstep::detail::inline reduce
