#include "replica/shared_sum.hpp"

#include "reduce/slice_sum.hpp"

namespace lockstep::detail {

SharedSum::SharedSum(const Model& model, const Accounts& accounts, SharedMemory& memory)
    : model_(model), accounts_(accounts), memory_(memory) {
  for (int rank = 0; rank < memory.size(); ++rank) {
    sums_.push_back(memory.peer(rank, model.storage.sums().data));
    squares_.push_back(memory.peer(rank, accounts.block_squares().data));
  }
}

Task SharedSum::run(const SumPlan& plan, Goal goal) {
  const int rank = memory_.rank();
  // The ledger goes first, since unscaling needs the total weight.
  co_await memory_.barrier();
  for (const Range& slice : slices_of(model_.layout.ledger().slices, rank)) {
    add_up(plan, slice.data, slice.bytes / size_of(f64), f64, false);
    hand_out(slice.data, slice.bytes);
  }
  co_await memory_.barrier();

  for (const Bucket& bucket : model_.layout.buckets()) {
    const bool frozen = model_.all_frozen(bucket);
    for (std::int64_t index = bucket.first_block; index < bucket.end_block; ++index) {
      const Block& block = model_.layout.blocks()[index];
      if (block.owner != rank) continue;
      if (!frozen) add_up(plan, block.sum, block.count, bucket.type, goal == Goal::shard);
      const Measure measure = accounts_.measure(index, any_owner, goal == Goal::gradients);
      model_.kernels().launch(measure, 1, nullptr);
      for (int peer = 0; peer < memory_.size(); ++peer) {
        if (peer != rank) as<double>(squares_[peer])[index] = *measure.squares;
      }
      if (!frozen && goal != Goal::shard) hand_out(block.sum, block.count * size_of(bucket.type));
    }
  }
  co_await memory_.barrier();
}

void SharedSum::add_up(const SumPlan& plan, void* sums, std::int64_t count, DType type,
                       bool takes) {
  if (plan.terms.empty()) return;
  const auto place = [&](int term) {
    return term == plan.home ? sums : on_rank(plan.terms[term].rank, sums);
  };
  additions_.clear();
  if (plan.own_terms == 0) {
    additions_.push_back({sums, on_rank(plan.terms[plan.home].rank, sums), Addition::move});
  }
  for (const auto [into, from] : plan.merges) {
    additions_.push_back({place(into), place(from), takes ? Addition::take : Addition::add});
  }
  model_.kernels().add(additions_, count, type, nullptr);
}

void SharedSum::hand_out(const void* sums, std::int64_t bytes) const {
  // The peers that were read last are the likeliest to be in cache.
  for (int step = memory_.size() - 1; step > 0; --step) {
    std::memcpy(on_rank((memory_.rank() + step) % memory_.size(), sums), sums, bytes);
  }
}

std::byte* SharedSum::on_rank(int rank, const void* sums) const {
  return sums_[rank] + (advance(sums, 0) - sums_[memory_.rank()]);
}

}  // namespace lockstep::detail
