#pragma once

#include "reduce/reducer.hpp"

namespace lockstep::detail::inline reduce {

/// Gives each slice of a bucket an owner, which adds it up in the plan's order: a reduce-scatter.
/// An all-gather follows, unless the optimizer is sharded and needs only the owner's copy.
class PartitionedReducer : public Reducer {
 public:
  using Reducer::Reducer;

  [[nodiscard]] ReduceMethod method() const override { return ReduceMethod::partitioned; }
  void reserve(bool sharded) override;
  void connect() override;
  Task reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) override;
  Task complete(Goal goal, const ReducePlan& plan, Stream stream) override;

 protected:
  /// Goes through `nodes`, which are those of the plan, less any first ones that are done.
  Task reduce_scatter(const Bucket& bucket, const ReducePlan& plan, std::span<const TreeNode> nodes,
                      Stream stream);

  const SumPlan by_rank =
      SumPlan::by_rank(model.team.size(), model.team.rank(), model.team.settings().fan_in,
                       model.team.topology().node_of_rank);

 private:
  DeviceArray<std::byte> scratch_;
  bool connected_ = false;
};

/// The same with NCCL's own reduce-scatter, for sums whose order is free. That needs no scratch
/// memory, and no connection between each pair of ranks.
class NativePartitionedReducer final : public PartitionedReducer {
 public:
  using PartitionedReducer::PartitionedReducer;

  void reserve(bool /*sharded*/) override {}
  void connect() override {}
  Task reduce(const Bucket& bucket, const ReducePlan& /*plan*/, Stream stream) override {
    return transport.reduce_scatter(sums.slices(bucket), bucket.type, Op::sum, stream);
  }
};

}  // namespace lockstep::detail::inline reduce
