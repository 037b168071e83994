#include "replica/early_measure.hpp"

#include <cstring>

namespace lockstep::detail {
namespace {

std::byte* end_of(const Block* block) {
  return advance(block->sum, block->count * size_of(wide_type(block->type)));
}

}  // namespace

EarlyMeasure::EarlyMeasure(const Model& model, const Accounts& accounts)
    : model_(model), accounts_(accounts) {
  for (const Block& block : model.layout.blocks()) by_address_.push_back(&block);
  std::ranges::sort(by_address_, {}, &Block::sum);
}

Task EarlyMeasure::start(double weight) {
  const Range squares = accounts_.block_squares();
  std::memset(squares.data, 0, squares.bytes);
  total_weight_ = weight;
  const Range total{&total_weight_, sizeof total_weight_};
  co_await model_.team.transport().allreduce(Ranges(&total, 1), f64, Op::sum, nullptr);
}

Task EarlyMeasure::reduce(const Bucket& bucket) {
  const Finish finish = [this](std::byte* sums, std::int64_t bytes) { measure(sums, bytes); };
  co_await model_.team.transport().sum_and_finish(bucket.ranges, bucket.type, finish);
}

Task EarlyMeasure::share_squares() {
  const Range squares = accounts_.block_squares();
  co_await model_.team.transport().allreduce(Ranges(&squares, 1), f64, Op::sum, nullptr);
}

// A stretch may begin and end within a block, and hold the padding between tensors.
void EarlyMeasure::measure(std::byte* sums, std::int64_t bytes) {
  std::byte* const end = sums + bytes;
  for (auto next = std::ranges::upper_bound(by_address_, sums, {}, end_of);
       next != by_address_.end() && (*next)->sum < end; ++next) {
    Block part = **next;
    std::byte* const first = std::max(sums, advance(part.sum, 0));
    part.count =
        static_cast<int>((std::min(end, end_of(*next)) - first) / size_of(wide_type(part.type)));
    part.sum = first;

    double square = 0;
    Measure kernel = accounts_.measure(*next - model_.layout.blocks().data(), any_owner, true);
    double* const total = std::exchange(kernel.squares, &square);
    kernel.blocks = &part;
    kernel.scaling.ledger = {&total_weight_};
    model_.kernels().launch(kernel, 1, nullptr);
    *total += square;
  }
}

}  // namespace lockstep::detail
