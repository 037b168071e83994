#pragma once

#include "reduce/reducer.hpp"

namespace lockstep::detail::inline reduce {

/// Gives each slice of a bucket an owner, which adds it up in the plan's order: a reduce-scatter.
/// An all-gather follows, unless the optimizer is sharded and needs only the owner's copy.
class PartitionedReducer : public Reducer {
 public:
  using Reducer::Reducer;

  [[nodiscard]] ReduceMethod method() const override { return ReduceMethod::partitioned; }
  void prepare(bool sharded) override;
  Task reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) override;
  Task complete(Goal goal, const ReducePlan& plan, Stream stream) override;

 protected:
  /// Collective. Both do nothing the second time.
  void allocate_scratch();
  void connect();
  /// Goes through `nodes`, which are those of the plan, less any first ones that are done.
  Task reduce_scatter(const Bucket& bucket, const ReducePlan& plan, std::span<const TreeNode> nodes,
                      Stream stream);

  const SumPlan by_rank =
      SumPlan::by_rank(model.team.size(), model.team.rank(), model.team.settings().fan_in);

 private:
  DeviceArray<std::byte> scratch_;
  bool connected_ = false;
};

}  // namespace lockstep::detail::inline reduce
