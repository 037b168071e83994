#include "reduce/shared_memory_reducer.hpp"

#include <cstring>

namespace lockstep::detail::inline reduce {

SharedMemoryReducer::SharedMemoryReducer(const ReducerParts& parts)
    : Reducer(parts),
      memory_(*model.team.shared_memory()),
      own_offer_(model.team.allocate(sizeof(Offer), "bookkeeping")),
      offers_(memory_.size()),
      gradients_(shared(model.storage.gradients().memory.get())),
      squares_(shared(norms.data())) {}

bool SharedMemoryReducer::usable() const {
  return own_offer_.shared && sums.results_shared() && !lacks_slots_;
}

Task SharedMemoryReducer::exchange_offers(const Contribution& own) {
  // A grain in private memory takes a pass in any case. With earlier ones, that pass adds them too.
  const Run grains = own.grains;
  const bool stores_last =
      accumulator.slots_for(grains) > 0 &&
      (!model.storage.gradients_shared() || (grains.count > 1 && accumulator.handed_over().any()));
  auto* const offer = data_of<Offer>(own_offer_.memory);
  *offer = {.slots = accumulator.slots_for({grains.first, grains.count - (stores_last ? 0 : 1)}),
            .last_in_gradient = grains.count > 0 && !stores_last,
            .factor = accumulator.factor(own)};
  co_await memory_.barrier();

  const SharedArray offers = shared(offer);
  for (int rank = 0; rank < memory_.size(); ++rank)
    offers_[rank] = *as<Offer>(on_rank(rank, offers, offer));
  slots_needed_ = std::ranges::max(offers_, {}, &Offer::slots).slots;
  co_await sums.share_slots(slots_needed_);
  lacks_slots_ = sums.shared_slots() < slots_needed_;
}

void SharedMemoryReducer::load(const Bucket& bucket, const Contribution& own, Stream stream) {
  if (own.grains.count == 0) return;
  if (&bucket == &model.layout.statistics()) return Reducer::load(bucket, own, stream);
  if (bucket.has_partial_sums && !offers_[memory_.rank()].last_in_gradient) {
    accumulator.store(bucket.blocks, own, stream);
  } else {
    accumulator.add_in_place(bucket.blocks, own, 1, stream);
  }
}

Task SharedMemoryReducer::complete(Goal goal, const ReducePlan& plan, Stream /*stream*/) {
  slots_.clear();
  for (int slot = 0; slot < slots_needed_; ++slot) slots_.push_back(shared(sums.slot(slot)));
  const Sums results = sums.results();
  if (results.place == Sums::Place::staged) results_ = shared(results.wide);

  // The statistics go first, since unscaling needs the total weight.
  co_await memory_.barrier();
  sum_statistics(plan.order);
  co_await memory_.barrier();
  sum_blocks(plan.order, goal);
  co_await memory_.barrier();
}

void SharedMemoryReducer::sum_statistics(const SumPlan& order) const {
  const Bucket& bucket = model.layout.statistics();
  const PeerSum sum(order, offers_, PeerSum::LastTerm::gradient);
  double* const entries = model.storage.statistics().entries;
  for (const Range& slice : ranges_of(sums.slices(bucket), memory_.rank())) {
    const std::int64_t count = slice.bytes / size_of(f64);
    for (std::int64_t job = 0; job < jobs_for(count); ++job) {
      const Stretch part(job, count);
      double* const own = as<double>(slice.data) + part.first;
      sum.run(part.count, {own, f64}, [&](PeerSum::Source source) -> Addend {
        if (source.slot == PeerSum::Source::gradient)
          return {on_rank(source.rank, gradients_, own), f64};
        const SharedArray& slot = slots_[source.slot];
        return {on_rank(source.rank, slot, as<double>(slot.own + bucket.offset) + (own - entries)),
                f64};
      });
    }
    write_to_peers(gradients_, slice.data, slice.bytes);
  }
}

void SharedMemoryReducer::sum_blocks(const SumPlan& order, Goal goal) const {
  const PeerSum of_gradients(order, offers_, PeerSum::LastTerm::gradient);
  const PeerSum of_partial_sums(order, offers_, PeerSum::LastTerm::as_offered);
  struct Job {
    std::int64_t block;
    const PeerSum* sum;  ///< Null in a frozen bucket.
  };
  std::vector<Job> jobs;
  for (const Bucket& bucket : model.layout.buckets()) {
    const PeerSum* sum = bucket.has_partial_sums ? &of_partial_sums : &of_gradients;
    if (model.all_frozen(bucket)) sum = nullptr;
    for (std::int64_t index = bucket.blocks.first; index < bucket.blocks.end; ++index) {
      if (model.layout.blocks()[index].owner == memory_.rank()) jobs.push_back({index, sum});
    }
  }

  const Sums results = sums.results();
  model.kernels().for_jobs(
      std::ssize(jobs), blocks_a_chunk, [&](std::int64_t first, std::int64_t end) {
        for (const auto [index, sum] : std::span(jobs).subspan(first, end - first)) {
          const Block& block = model.layout.blocks()[index];
          if (sum != nullptr) sum_block(block, *sum, goal);
          model.kernels().launch(norms.kernel(index, results, goal), 1, nullptr);
          write_to_peers(squares_, norms.data() + index, size_of(f64));
          if (sum == nullptr || is_sharded(goal)) continue;
          const Addend result = results.of(block);
          write_to_peers(block.staged ? results_ : gradients_, result.data,
                         block.count * size_of(result.type));
        }
      });
}

void SharedMemoryReducer::sum_block(const Block& block, const PeerSum& sum, Goal goal) const {
  const auto locate = [&](PeerSum::Source source) -> Addend {
    if (source.slot != PeerSum::Source::gradient) {
      const SharedArray& slot = slots_[source.slot];
      return {on_rank(source.rank, slot, slot.own + block.offset), wide_type(block.type)};
    }
    const bool gets_result = !block.staged && (source.rank == memory_.rank() || !is_sharded(goal));
    return {on_rank(source.rank, gradients_, block.gradient), block.type,
            offers_[source.rank].factor, !gets_result};
  };
  sum.run(block.count, sums.results().of(block), std::cref(locate));
}

SharedMemoryReducer::SharedArray SharedMemoryReducer::shared(void* own) const {
  return {as<std::byte>(own), memory_.peer(memory_.rank() + 1, own) - as<std::byte>(own)};
}

std::byte* SharedMemoryReducer::on_rank(int rank, const SharedArray& array, void* place) const {
  return advance(place, (rank - memory_.rank()) * array.stride);
}

void SharedMemoryReducer::write_to_peers(const SharedArray& array, void* place,
                                         std::int64_t bytes) const {
  // The peers that were read last are the likeliest to be in cache.
  for (int step = memory_.size() - 1; step > 0; --step) {
    std::memcpy(on_rank((memory_.rank() + step) % memory_.size(), array, place), place, bytes);
  }
}

}  // namespace lockstep::detail::inline reduce
