#include "reduce/allreduce_reducer.hpp"

#include "reduce/statistics_kernels.hpp"

namespace lockstep::detail::inline reduce {

bool AllreduceReducer::defers(const Bucket& bucket) const {
  return model.team.size() > 1 && &bucket == &model.layout.buckets().back() && bucket.type == f32 &&
         bucket.bytes <= 4 * mib && !model.all_frozen(bucket);
}

Task AllreduceReducer::reduce(const Bucket& bucket, const ReducePlan& /*plan*/, Stream stream) {
  return defers(bucket) ? Task()
                        : transport.allreduce(sums.ranges(bucket), bucket.type, Op::sum, stream);
}

Task AllreduceReducer::complete(Goal goal, const ReducePlan& /*plan*/, Stream stream) {
  co_await reduce_rest(stream);
  model.launch_on_blocks(norms.kernel(0, sums.results(), goal), stream);
}

Task AllreduceReducer::reduce_rest(Stream stream) {
  const std::vector<Bucket>& buckets = model.layout.buckets();
  if (buckets.empty() || !defers(buckets.back())) {
    co_await transport.allreduce(sums.ranges(model.layout.statistics()), f64, Op::sum, stream);
    co_return;
  }
  const Range encoded = model.storage.encoded_statistics();
  const Ranges deferred = sums.ranges(buckets.back());
  std::vector<Range> ranges(deferred.begin(), deferred.end());
  if (!buckets.back().staged && ranges.front().data == advance(encoded.data, encoded.bytes)) {
    ranges.front().data = encoded.data;
    ranges.front().bytes += encoded.bytes;
  } else {
    ranges.push_back(encoded);
  }
  RecodeStatistics recode{model.storage.statistics(),
                          StepStatistics::size_for(model.storage.size()), as<float>(encoded.data),
                          RecodeStatistics::encode};
  model.kernels().launch(recode, 1, stream);
  co_await transport.allreduce(ranges, f32, Op::sum, stream);
  recode.direction = RecodeStatistics::decode;
  model.kernels().launch(recode, 1, stream);
}

}  // namespace lockstep::detail::inline reduce
