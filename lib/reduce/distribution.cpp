#include "reduce/distribution.hpp"

#include "device/host/copy_past_cache.hpp"

namespace lockstep::detail::inline reduce {

namespace {
Task all_arrive(SharedMemory& memory) { co_await memory.barrier(); }
}  // namespace

void Mirrors::write(void* values, std::int64_t bytes) const {
  for (const std::ptrdiff_t offset : offsets) {
    std::byte* const to = advance(values, offset);
    fit_in_cache ? void(std::memcpy(to, values, bytes)) : copy_past_cache(to, values, bytes);
  }
}

ValueDistribution::ValueDistribution(const Model& model) : model_(model) {
  for (const Bucket& bucket : model.layout.buckets())
    slices_.push_back(model.layout.slices(bucket, {Layout::Array::values}));
  const SharedMemory* memory = model.team.shared_memory();
  if (memory == nullptr || !model.storage.values_shared()) return;
  constexpr std::int64_t last_level_cache = 32 * mib;
  mirrors_.fit_in_cache =
      model.layout.wide_bytes({0, model.blocks.size()}) * memory->size() < last_level_cache;
  const void* const own = model.storage[model.storage.parameters().front()].values;
  for (int step = 1; step < memory->size(); ++step) {
    mirrors_.offsets.push_back(memory->peer((memory->rank() + step) % memory->size(), own) -
                               advance(own, 0));
  }
}

void ValueDistribution::distribute() {
  if (!mirrors_.offsets.empty())
    return model_.team.monitor().run(all_arrive(*model_.team.shared_memory()));
  allgather([&](const Bucket& bucket) { return !model_.all_frozen(bucket); });
}

void ValueDistribution::allgather_all() {
  allgather([](const Bucket& /*bucket*/) { return true; });
}

void ValueDistribution::allgather(const std::function<bool(const Bucket&)>& wanted) {
  TeamState& team = model_.team;
  const Stream side = team.streams().side(model_.stream());
  team.streams().fork(model_.stream());
  {
    const Tracer::StreamSpan span(team.tracer(), "values", side);
    for (std::size_t index = 0; index < slices_.size(); ++index) {
      if (wanted(model_.layout.buckets()[index]))
        team.monitor().run(team.transport().allgather(slices_[index], side));
    }
  }
  team.streams().join(model_.stream());
}

}  // namespace lockstep::detail::inline reduce
