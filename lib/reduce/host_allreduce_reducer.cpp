#include "reduce/host_allreduce_reducer.hpp"

#include <cstring>

namespace lockstep::detail::inline reduce {

void HostAllreduceReducer::reserve(bool /*sharded*/) {
  by_address_.clear();
  for (std::int64_t index = 0; const Block& block : model.layout.blocks()) {
    const Addend sum = sums.results().of(block);
    by_address_.push_back(
        {advance(sum.data, 0), advance(sum.data, block.count * size_of(sum.type)), index++});
  }
  std::ranges::sort(by_address_, {}, &BlockSum::begin);
}

// Unscaling needs the total weight, long before the statistics are summed.
Task HostAllreduceReducer::start(const ReducePlan& plan) {
  std::memset(norms.data(), 0, norms.of_blocks().bytes);
  total_weight_ = plan.weight;
  const Range total{&total_weight_, sizeof total_weight_};
  co_await transport.allreduce(Ranges(&total, 1), f64, Op::sum, nullptr);
}

Task HostAllreduceReducer::reduce(const Bucket& bucket, const ReducePlan& /*plan*/,
                                  Stream /*stream*/) {
  if (defers(bucket)) co_return;
  const Finish finish = [this](std::byte* stretch, std::int64_t bytes) {
    finish_stretch(stretch, bytes);
  };
  co_await transport.sum_and_finish(sums.ranges(bucket), bucket.type, finish);
}

Task HostAllreduceReducer::complete(Goal /*goal*/, const ReducePlan& /*plan*/, Stream stream) {
  co_await reduce_rest(stream);
  co_await norms.allreduce(stream);
  if (const Bucket& last = model.layout.buckets().back(); defers(last)) {
    model.kernels().launch(norms.kernel(last.blocks.first, sums.results(), Goal::gradients),
                           last.blocks.size(), stream);
  }
}

// A stretch may begin and end within a block, and hold the padding between tensors.
void HostAllreduceReducer::finish_stretch(std::byte* stretch, std::int64_t bytes) {
  std::byte* const end = stretch + bytes;
  Scaling scaling = model.scaling();
  scaling.statistics = {&total_weight_};
  for (auto next = std::ranges::upper_bound(by_address_, stretch, {}, &BlockSum::end);
       next != by_address_.end() && next->begin < end; ++next) {
    const Block& block = model.layout.blocks()[next->block];
    if (model.frozen[block.tensor]) continue;
    const Addend part{std::max(stretch, next->begin), wide_type(block.type)};
    const std::int64_t count =
        (std::min(end, next->end) - advance(part.data, 0)) / size_of(part.type);
    run_vectorised([&] {
      norms.data()[next->block] += squared_norm(HostThreadGroup(), count, part, scaling, part.data);
    });
  }
}

}  // namespace lockstep::detail::inline reduce
