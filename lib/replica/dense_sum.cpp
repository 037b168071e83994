#include "replica/dense_sum.hpp"

namespace lockstep::detail {
namespace {
constexpr std::int64_t small_bytes = 4 * mib;
}

DenseSum::DenseSum(const Model& model, const Accounts& accounts)
    : model_(model), accounts_(accounts), plan_(model.plan_by_rank) {
  TeamState& team = model.team;
  partial_sums_.home = as<std::byte>(model.storage.sums().data);
  if (team.size() > 1 && model.options.compress != Compression::none) {
    team.agreement().agree([&] { compressed_.emplace(model, accounts.history()); });
  } else if (team.size() > 1 && team.shared_memory() != nullptr && model.storage.sums_shared() &&
             accounts.block_squares().shared) {
    shared_.emplace(model, accounts, *team.shared_memory());
  }
  // Below a few pieces, the sums are still in cache at the end of the step.
  if (is_plain_allreduce() && model.device().space() == Space::host && model.blocks.size() > 0 &&
      model.storage.sums().bytes > 4 * team.settings().piece_bytes) {
    early_.emplace(model, accounts);
  }
  const bool relays_compressed = compressed_ && team.size() > team.settings().fan_in;
  if (model.options.reproducible || relays_compressed) make_scratch();
}

void DenseSum::set_sharded(bool sharded) {
  if (sharded && !shared_) make_scratch();
  sharded_ = sharded;
}

void DenseSum::make_scratch() {
  if (scratch_.size() > 0) return;
  // On the host, rounds that fit the cache beat fewer rounds.
  const std::int64_t most = model_.device().space() == Space::host ? 4 * mib : 32 * mib;
  const std::int64_t wanted = std::min(2 * model_.blocks.size() * checksum_block_bytes, most);
  TeamState& team = model_.team;
  const std::int64_t bytes = SliceSum::scratch_bytes(team.size(), team.settings().fan_in, wanted);
  team.agreement().agree([&] { scratch_ = {model_.device(), bytes, "reduction"}; });
}

void DenseSum::fold(std::int64_t first_block, std::int64_t blocks, double weight, Stream stream) {
  if (!model_.has_staged_gradients) return;
  const double factor = model_.options.grain == Reduction::mean ? weight : 1;
  model_.kernels().launch(Fold{model_.blocks.data() + first_block, factor}, blocks, stream);
}

void DenseSum::carry(const Bucket& bucket, Run grains, bool more, Stream stream) {
  if (!model_.options.reproducible || grains.count == 0) return;
  const Range& sums = bucket.ranges.front();
  std::vector<Addition> additions;
  partial_sums_.carry(grains, sums.data, more, additions);
  model_.kernels().add(additions, sums.bytes / size_of(bucket.type), bucket.type, stream);
}

void DenseSum::stow(Run grains, double weight) {
  const Stream stream = model_.stream();
  stowed_weight_ += weight;
  if (model_.options.reproducible && Carry(grains).slot == std::ssize(slots_)) {
    slots_.push_back(model_.device().allocate(model_.storage.sums().bytes, "reproducible sums"));
    partial_sums_.slots.push_back(slots_.back().get());
  }
  fold(0, model_.blocks.size(), weight, stream);
  if (!model_.options.reproducible) return;
  for (const Bucket& bucket : model_.layout.buckets()) {
    if (!model_.all_frozen(bucket)) carry(bucket, grains, true, stream);
  }
  carry(model_.layout.ledger(), grains, true, stream);
}

void DenseSum::plan(std::span<const Run> runs) {
  plan_ = SumPlan::by_index(runs, model_.team.rank(), model_.team.settings().fan_in);
}

Task DenseSum::start(Run grains, double weight) {
  const double own_weight = std::exchange(stowed_weight_, 0) + (grains.count > 0 ? weight : 0);
  return unscales_on_arrival() ? early_->start(own_weight) : Task();
}

Task DenseSum::scatter(const Bucket& bucket, Stream stream) {
  TeamState& team = model_.team;
  std::span<const Junction> junctions = plan_.junctions;
  // Later stages send f32, so that nothing is rounded again. They move far less.
  if (compresses(bucket) && junctions.front().stage == 0) {
    co_await compressed_->collect(bucket, junctions.front(), stream);
    junctions = junctions.subspan(1);
  }
  const SliceSum sum{team.transport(), model_.kernels(), scratch_.span(), team.rank()};
  co_await sum.run(plan_, junctions, partial_sums_, bucket.slices, bucket.type, stream);
}

Task DenseSum::gather(const Bucket& bucket, Stream stream) const {
  return model_.team.transport().allgather(bucket.slices, stream);
}

Task DenseSum::reduce(const Bucket& bucket, Run grains, double weight, Stream stream) {
  Transport& transport = model_.team.transport();
  if (grains.count > 0)
    fold(bucket.first_block, bucket.end_block - bucket.first_block, weight, stream);
  carry(bucket, grains, false, stream);
  if (takes_shared_path() || waits_for_ledger(bucket)) co_return;

  if (compresses(bucket)) {
    co_await scatter(bucket, stream);
    if (!sharded_) co_await compressed_->gather(bucket, stream);
  } else if (sharded_ || model_.options.reproducible) {
    co_await scatter(bucket, stream);
    if (!sharded_) co_await gather(bucket, stream);
  } else if (unscales_on_arrival()) {
    co_await early_->reduce(bucket);
  } else {
    co_await transport.allreduce(bucket.ranges, bucket.type, Op::sum, stream);
  }
}

bool DenseSum::is_plain_allreduce() const {
  return model_.team.size() > 1 && !shared_ && !compressed_ && !sharded_ &&
         !model_.options.reproducible;
}

bool DenseSum::waits_for_ledger(const Bucket& bucket) const {
  return is_plain_allreduce() && &bucket == &model_.layout.buckets().back() && bucket.type == f32 &&
         bucket.bytes <= small_bytes && !model_.all_frozen(bucket);
}

bool DenseSum::unscales_on_arrival() const { return early_ && !sharded_; }

Task DenseSum::reduce_ledger(Stream stream) {
  Transport& transport = model_.team.transport();
  const Bucket& ledger = model_.layout.ledger();
  const std::vector<Bucket>& buckets = model_.layout.buckets();
  if (model_.options.reproducible) {
    co_await scatter(ledger, stream);
    co_await gather(ledger, stream);
  } else if (buckets.empty() || !waits_for_ledger(buckets.back())) {
    co_await transport.allreduce(ledger.ranges, f64, Op::sum, stream);
  } else {
    const Range recoded = model_.storage.recoded_ledger();
    std::vector<Range> ranges = buckets.back().ranges;
    if (ranges.front().data == advance(recoded.data, recoded.bytes)) {
      ranges.front().data = recoded.data;
      ranges.front().bytes += recoded.bytes;
    } else {
      ranges.push_back(recoded);
    }
    RecodeLedger recode{model_.storage.ledger(), Ledger::size_for(model_.storage.size()),
                        as<float>(recoded.data), false};
    model_.kernels().launch(recode, 1, stream);
    co_await transport.allreduce(ranges, f32, Op::sum, stream);
    recode.back = true;
    model_.kernels().launch(recode, 1, stream);
  }
}

Task DenseSum::complete(Goal goal, Run grains, Stream stream) {
  carry(model_.layout.ledger(), grains, false, stream);
  cleared_others_ = takes_shared_path() && goal == Goal::shard;
  if (takes_shared_path()) {
    co_await shared_->run(plan_, goal);
    co_return;
  }

  Transport& transport = model_.team.transport();
  co_await reduce_ledger(stream);
  if (unscales_on_arrival()) {
    co_await early_->share_squares();
    if (const Bucket& last = model_.layout.buckets().back(); waits_for_ledger(last)) {
      model_.kernels().launch(accounts_.measure(last.first_block, any_owner, true),
                              last.end_block - last.first_block, stream);
    }
    co_return;
  }
  if (goal == Goal::shard) {
    // Each square is nonzero on one rank at most, so the order of this sum does not matter.
    const Range squares = accounts_.block_squares();
    model_.launch_on_blocks(accounts_.measure(0, model_.team.rank(), false), stream);
    co_await transport.allreduce(Ranges(&squares, 1), f64, Op::sum, stream);
    co_return;
  }
  for (const Bucket& bucket : model_.layout.buckets()) {
    if (sharded_ && !model_.all_frozen(bucket)) co_await gather(bucket, stream);
  }
  model_.launch_on_blocks(accounts_.measure(0, any_owner, goal == Goal::gradients), stream);
}

void DenseSum::add_saved_arrays(std::vector<SavedArray>& arrays) const {
  if (compressed_) compressed_->add_saved_arrays(arrays);
}

}  // namespace lockstep::detail
