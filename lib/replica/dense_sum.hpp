#pragma once

#include "reduce/slice_sum.hpp"
#include "replica/compressed_sum.hpp"
#include "replica/early_measure.hpp"
#include "replica/shared_sum.hpp"

namespace lockstep::detail {

/// The sum of the dense gradients and the ledger, over a rank's grains and then over the ranks, by
/// whichever means the options and the team call for:
///
///   CPU ranks on one node             `SharedSum`, all at once
///   compress                          `CompressedSum`, bucket by bucket
///   reproducible, or a shard          `SliceSum`, bucket by bucket
///   otherwise                         the transport's allreduce, bucket by bucket
class DenseSum {
 public:
  /// Collective.
  DenseSum(const Model& model, const Accounts& accounts);

  /// Whether ranks read each other's memory. Then there is nothing to overlap, because the cores
  /// that would compute are the ones that add.
  [[nodiscard]] bool in_shared_memory() const { return shared_.has_value(); }
  [[nodiscard]] bool sharded() const { return sharded_; }
  /// Collective, between steps.
  void set_sharded(bool sharded);

  /// Whether the bucket waits for `complete`, to share one allreduce with the ledger. The last one
  /// does if it is small: then the number of collectives counts for more than an early start.
  [[nodiscard]] bool waits_for_ledger(const Bucket& bucket) const;

  /// Whether `EarlyMeasure` does the allreduce, so that the sums come out of it unscaled.
  [[nodiscard]] bool unscales_on_arrival() const;

  /// Puts away the gradients of the last of `grains`, and its ledger, to make room for another
  /// grain.
  void stow(Run grains, double weight);
  /// Before the step's first bucket: every rank's grains, if the sum is reproducible.
  void plan(std::span<const Run> runs);
  /// Collective, before the step's first bucket. `weight` is that of the last of `grains`.
  Task start(Run grains, double weight);
  /// Collective. The last of this rank's `grains`, if it has any, is done with the bucket.
  Task reduce(const Bucket& bucket, Run grains, double weight, Stream stream);
  /// Collective, after the last bucket. Reduces the ledger, and leaves every square on every rank.
  Task complete(Goal goal, Run grains, Stream stream);
  /// Whether the last reduction left zeros in the sums that this rank does not own.
  [[nodiscard]] bool cleared_others() const { return cleared_others_; }
  [[nodiscard]] std::int64_t wire_bytes(const Bucket& bucket) const {
    return compresses(bucket) ? bucket.bytes / 2 : bucket.bytes;
  }

  void add_saved_arrays(std::vector<SavedArray>& arrays) const;

 private:
  void make_scratch();
  void fold(std::int64_t first_block, std::int64_t blocks, double weight, Stream stream);
  void carry(const Bucket& bucket, Run grains, bool more, Stream stream);
  [[nodiscard]] bool takes_shared_path() const { return shared_ && plan_.most_terms <= 1; }
  [[nodiscard]] bool compresses(const Bucket& bucket) const {
    return compressed_ && bucket.type == f32;
  }
  [[nodiscard]] bool is_plain_allreduce() const;
  Task reduce_ledger(Stream stream);
  Task scatter(const Bucket& bucket, Stream stream);
  Task gather(const Bucket& bucket, Stream stream) const;

  const Model& model_;
  const Accounts& accounts_;
  bool sharded_ = false;
  bool cleared_others_ = false;
  double stowed_weight_ = 0;
  SumPlan plan_;
  PartialSums partial_sums_;
  std::vector<Memory> slots_;
  DeviceArray<std::byte> scratch_;
  std::optional<SharedSum> shared_;
  std::optional<CompressedSum> compressed_;
  std::optional<EarlyMeasure> early_;
};

}  // namespace lockstep::detail
