#pragma once

#include "reduce/reducer.hpp"

namespace lockstep::detail::inline reduce {

/// Sums each bucket with the transport's own allreduce.
class AllreduceReducer : public Reducer {
 public:
  using Reducer::Reducer;

  [[nodiscard]] ReduceMethod method() const override { return ReduceMethod::allreduce; }
  Task reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) override;
  Task complete(Goal goal, const ReducePlan& plan, Stream stream) override;
  /// A small last bucket shares one allreduce with the statistics. For such a bucket, the number of
  /// collectives counts for more than an early start.
  [[nodiscard]] bool defers(const Bucket& bucket) const override;

 protected:
  /// Sums the statistics, and the deferred bucket if there is one.
  Task reduce_rest(Stream stream);
};

}  // namespace lockstep::detail::inline reduce
