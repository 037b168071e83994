#pragma once

#include "replica/accounts.hpp"

namespace lockstep::detail {

/// Measures and unscales sums on the host inside their allreduce: each stretch on the one rank that
/// has just added it up, while it is in cache. That saves every rank a pass over all of them, and
/// costs two small collectives a step.
class EarlyMeasure {
 public:
  EarlyMeasure(const Model& model, const Accounts& accounts);

  /// Collective, before the step's first bucket. `weight` is that of this rank's grains.
  Task start(double weight);
  /// Collective. The allreduce of a bucket.
  Task reduce(const Bucket& bucket);
  /// Collective, after the last bucket. Leaves every square on every rank, those of buckets that
  /// `reduce` has not seen as zero.
  Task share_squares();

 private:
  void measure(std::byte* sums, std::int64_t bytes);

  const Model& model_;
  const Accounts& accounts_;
  std::vector<const Block*> by_address_;
  double total_weight_ = 0;
};

}  // namespace lockstep::detail
