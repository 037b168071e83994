#pragma once

#include "reduce/allreduce_reducer.hpp"

namespace lockstep::detail::inline reduce {

/// An allreduce of host memory that also takes the norm of the sums and unscales them. It does so
/// for each stretch on the one rank that has just added it up, while it is in cache. That saves
/// every rank a pass over all the sums, and costs two small collectives a step.
class HostAllreduceReducer final : public AllreduceReducer {
 public:
  using AllreduceReducer::AllreduceReducer;

  void reserve(bool sharded) override;
  Task start(const ReducePlan& plan) override;
  Task reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) override;
  Task complete(Goal goal, const ReducePlan& plan, Stream stream) override;
  [[nodiscard]] SumState state_after(Goal /*goal*/) const override { return {.unscaled = true}; }

 private:
  struct BlockSum {
    std::byte* begin;
    std::byte* end;
    std::int64_t block;
  };

  void finish_stretch(std::byte* stretch, std::int64_t bytes);

  std::vector<BlockSum> by_address_;
  double total_weight_ = 0;
};

}  // namespace lockstep::detail::inline reduce
