#include "reduce/host_allreduce_reducer.hpp"

#include <cstring>

namespace lockstep::detail::inline reduce {
namespace {

std::byte* end_of(const Block* block) {
  return advance(block->sum, block->count * size_of(wide_type(block->type)));
}

}  // namespace

HostAllreduceReducer::HostAllreduceReducer(const Model& model, const SquaredNorms& norms)
    : AllreduceReducer(model, norms) {
  for (const Block& block : model.layout.blocks()) by_address_.push_back(&block);
  std::ranges::sort(by_address_, {}, &Block::sum);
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
  const Finish finish = [this](std::byte* sums, std::int64_t bytes) {
    finish_stretch(sums, bytes);
  };
  co_await transport.sum_and_finish(bucket.ranges, bucket.type, finish);
}

Task HostAllreduceReducer::complete(Goal /*goal*/, const ReducePlan& /*plan*/, Stream stream) {
  co_await reduce_rest(stream);
  const Range squares = norms.of_blocks();
  co_await transport.allreduce(Ranges(&squares, 1), f64, Op::sum, stream);
  if (const Bucket& last = model.layout.buckets().back(); defers(last)) {
    model.kernels().launch(norms.kernel(last.first_block, Goal::gradients),
                           last.end_block - last.first_block, stream);
  }
}

// A stretch may begin and end within a block, and hold the padding between tensors.
void HostAllreduceReducer::finish_stretch(std::byte* sums, std::int64_t bytes) {
  std::byte* const end = sums + bytes;
  for (auto next = std::ranges::upper_bound(by_address_, sums, {}, end_of);
       next != by_address_.end() && (*next)->sum < end; ++next) {
    Block part = **next;
    std::byte* const first = std::max(sums, advance(part.sum, 0));
    part.count =
        static_cast<int>((std::min(end, end_of(*next)) - first) / size_of(wide_type(part.type)));
    part.sum = first;

    double square = 0;
    BlockNorms kernel = norms.kernel(*next - model.layout.blocks().data(), Goal::gradients);
    double* const total = std::exchange(kernel.squares, &square);
    kernel.blocks = &part;
    kernel.scaling.statistics = {&total_weight_};
    model.kernels().launch(kernel, 1, nullptr);
    *total = add_by_default(*total, square);
  }
}

}  // namespace lockstep::detail::inline reduce
