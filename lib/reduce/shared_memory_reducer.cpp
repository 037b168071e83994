#include "reduce/shared_memory_reducer.hpp"

namespace lockstep::detail::inline reduce {

SharedMemoryReducer::SharedMemoryReducer(const Model& model, const SquaredNorms& norms,
                                         SharedMemory& memory)
    : Reducer(model, norms), memory_(memory) {
  for (int rank = 0; rank < memory.size(); ++rank) {
    sums_.push_back(memory.peer(rank, model.storage.sums().data));
    squares_.push_back(memory.peer(rank, norms.data()));
  }
}

Task SharedMemoryReducer::complete(Goal goal, const ReducePlan& plan, Stream /*stream*/) {
  const Addition::Kind kind = goal == Goal::shard ? Addition::take : Addition::add;
  const int rank = memory_.rank();
  // The statistics go first, since unscaling needs the total weight.
  co_await memory_.barrier();
  for (const Range& slice : ranges_of(model.layout.statistics().slices, rank)) {
    add_up(plan.order, slice.data, slice.bytes / size_of(f64), f64, Addition::add);
    write_to_peers(slice.data, slice.bytes);
  }
  co_await memory_.barrier();

  for (const Bucket& bucket : model.layout.buckets()) {
    const bool frozen = model.all_frozen(bucket);
    for (std::int64_t index = bucket.first_block; index < bucket.end_block; ++index) {
      const Block& block = model.layout.blocks()[index];
      if (block.owner != rank) continue;
      if (!frozen) add_up(plan.order, block.sum, block.count, bucket.type, kind);
      const BlockNorms norm = norms.kernel(index, goal);
      model.kernels().launch(norm, 1, nullptr);
      for (int peer = 0; peer < memory_.size(); ++peer) {
        if (peer != rank) as<double>(squares_[peer])[index] = *norm.squares;
      }
      if (!frozen && goal != Goal::shard)
        write_to_peers(block.sum, block.count * size_of(bucket.type));
    }
  }
  co_await memory_.barrier();
}

void SharedMemoryReducer::add_up(const SumPlan& plan, void* sums, std::int64_t count, DType type,
                                 Addition::Kind kind) {
  if (plan.terms.empty()) return;
  const auto place = [&](int term) {
    return term == plan.home ? sums : on_rank(plan.terms[term].rank, sums);
  };
  additions_.clear();
  if (plan.own_terms == 0) {
    additions_.push_back({sums, on_rank(plan.terms[plan.home].rank, sums), Addition::move});
  }
  for (const auto [into, from] : plan.merges) {
    additions_.push_back({place(into), place(from), kind});
  }
  model.kernels().add(additions_, count, type, nullptr);
}

void SharedMemoryReducer::write_to_peers(const void* sums, std::int64_t bytes) const {
  // The peers that were read last are the likeliest to be in cache.
  for (int step = memory_.size() - 1; step > 0; --step) {
    std::memcpy(on_rank((memory_.rank() + step) % memory_.size(), sums), sums, bytes);
  }
}

std::byte* SharedMemoryReducer::on_rank(int rank, const void* sums) const {
  return sums_[rank] + (advance(sums, 0) - sums_[memory_.rank()]);
}

}  // namespace lockstep::detail::inline reduce
