#include "reduce/sum_memory.hpp"

#include "reduce/gradient_kernels.hpp"

namespace lockstep::detail::inline reduce {

SumMemory::SumMemory(const Model& model)
    : model_(model), layout_(model.layout), places_(layout_.buckets().size() + 1) {
  for (const Bucket& bucket : layout_.buckets()) {
    if (!bucket.staged) place(bucket, {Layout::Array::gradients});
  }
  const Range statistics = {.data = model.storage.statistics().entries,
                            .bytes = layout_.statistics().bytes,
                            .shared = model.storage.gradients().shared};
  places_.back() = {{statistics}, even_slices(statistics, f64, model.team.size())};
}

void SumMemory::place(const Bucket& bucket, Layout::Array array) {
  places_[bucket.index] = {layout_.ranges(bucket, array), layout_.slices(bucket, array)};
}

SumMemory::Kept SumMemory::choose(bool sharded) const {
  if (layout_.staged().size() == 0) return Kept::nothing;
  if (model_.team.size() == 1) return Kept::all;
  if (sharded) return Kept::shard;
  // In place, only compression stages a gradient, and its result has 16 bits anyway.
  return accumulates_in_place(model_.options) ? Kept::nothing : Kept::all;
}

void SumMemory::arrange(bool sharded) {
  const Kept kept = choose(sharded);
  TeamState& team = model_.team;
  if (team.size() == 1) kept_ = kept;  // With one grain it needs no memory.
  if (kept == kept_) return;

  Allocation results;
  if (kept == Kept::all) {
    results = team.allocate(layout_.wide_bytes(layout_.staged()), "gradients");
  } else if (kept == Kept::shard) {
    team.agreement().agree([&] {
      results.memory = model_.device().allocate(layout_.shard_bytes(team.rank()), "gradients");
    });
  }
  if (results_.memory || window_) team.streams().wait_for(model_.stream());
  kept_ = kept;
  retired_.push_back(std::exchange(results_, std::move(results)).memory);
  retired_.push_back(std::move(window_));
  for (Allocation& slot : std::exchange(slots_, {})) retired_.push_back(std::move(slot.memory));
  if (frees_) retired_.clear();
  has_operands_ = false;
}

void SumMemory::reserve_operands() {
  if (has_operands_) return;
  std::int64_t largest = 0;
  for (const Bucket& bucket : layout_.buckets()) {
    if (bucket.staged) largest = std::max(largest, layout_.wide_bytes(bucket.blocks));
  }
  if (kept_ != Kept::all) {
    window_ = model_.device().allocate(largest, "reduction");
  } else if (!results_.memory) {
    results_.memory = model_.device().allocate(layout_.wide_bytes(layout_.staged()), "gradients");
  }
  for (const Bucket& bucket : layout_.buckets()) {
    if (!bucket.staged) continue;
    const Sums sums = operands(bucket);
    place(bucket,
          {Layout::Array::wide, sums.wide + (bucket.offset - sums.origin), results_.shared});
  }
  has_operands_ = true;
}

Sums SumMemory::operands(const Bucket& bucket) const {
  return window_ ? Sums{Sums::Place::staged, window_.get(), bucket.offset} : results();
}

void SumMemory::keep(const Bucket& bucket, Stream stream) const {
  if (!bucket.staged || !window_) return;
  const CopySums copy{model_.blocks.data() + bucket.blocks.first, operands(bucket), results(),
                      keeper()};
  model_.kernels().launch(copy, bucket.blocks.size(), stream);
}

Sums SumMemory::results() const {
  if (kept_ == Kept::nothing) return {};
  return {kept_ == Kept::shard ? Sums::Place::shard : Sums::Place::staged, results_.memory.get()};
}

int SumMemory::keeper() const { return kept_ == Kept::shard ? model_.team.rank() : any_owner; }

bool SumMemory::results_are_slot() const {
  return kept_ == Kept::all && !model_.options.reproducible;
}

std::int64_t SumMemory::slot_bytes() const {
  return layout_.statistics().offset + layout_.statistics().bytes;
}

std::string_view SumMemory::slot_purpose() const {
  return model_.options.reproducible ? "reproducible sums" : "gradients";
}

std::byte* SumMemory::slot(int number) {
  if (results_are_slot()) {
    if (!results_.memory) reserve_operands();
    return results_.memory.get();
  }
  if (number == std::ssize(slots_))
    slots_.push_back({model_.device().allocate(slot_bytes(), slot_purpose())});
  return slots_[number].memory.get();
}

PartialSums SumMemory::partial_sums(const Bucket& bucket) const {
  PartialSums sums{as<std::byte>(ranges(bucket).front().data)};
  if (!model_.options.reproducible) return sums;
  for (const Allocation& slot : slots_) sums.slots.push_back(slot.memory.get() + bucket.offset);
  return sums;
}

int SumMemory::shared_slots() const {
  if (results_are_slot()) return results_.shared ? 1 : 0;
  return static_cast<int>(std::ranges::count(slots_, true, &Allocation::shared));
}

Task SumMemory::share_slots(int count) {
  for (int number = shared_slots(); number < count; ++number) {
    Allocation shared;
    co_await model_.team.transport().allocate(shared, slot_bytes(), slot_purpose());
    if (!shared.shared) co_return;
    if (number == std::ssize(slots_)) slots_.emplace_back();
    if (const Memory& own = slots_[number].memory)
      model_.device().copy(shared.memory.get(), own.get(), slot_bytes(), nullptr);
    slots_[number] = std::move(shared);
  }
}

}  // namespace lockstep::detail::inline reduce
