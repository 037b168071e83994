#include "optimizer/shard.hpp"

#include "optimizer/attachment.hpp"

namespace lockstep::detail::inline optimizer {

Shard::Shard(const Model& model, const Groups& groups, const std::vector<int>& owners,
             bool averages)
    : model_(model), sharded_(!owners.empty()), spans_(model.storage.size()) {
  find_spans(owners);
  const std::int64_t bytes = lay_out(groups, averages);
  Agreement& agreement = model.team.agreement();
  agreement.agree([&] {
    require_room(model, bytes,
                 "Plain SGD keeps none, and sharding divides that of dense parameters among the "
                 "ranks.");
  });
  agreement.agree([&] {
    memory_ = model.device().allocate(bytes, "optimizer state");
    cut_blocks(groups);
  });
}

void Shard::find_spans(const std::vector<int>& owners) {
  for (const Block& block : model_.layout.blocks()) {
    const int owner = sharded_ ? owners[block.tensor] : model_.team.rank();
    if ((owner == any_owner ? block.owner : owner) != model_.team.rank()) continue;
    std::vector<Span>& spans = spans_[block.tensor];
    if (spans.empty() || spans.back().first + spans.back().count != block.first)
      spans.push_back({block.first, 0});
    spans.back().count += block.count;
  }
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const Stored& tensor = model_.storage[id];
    if (tensor.spec->kind == TensorKind::table) spans_[id] = {{0, tensor.count}};
  }
}

std::int64_t Shard::lay_out(const Groups& groups, bool averages) {
  std::int64_t end = 0;
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const DType type = model_.storage[id].spec->type;
    for (Span& span : spans_[id]) {
      span.offsets.reserve(first_slot + groups.slots_of(id).size());
      const auto place = [&] {
        const std::int64_t bytes = span.count * size_of(wide_type(type));
        // Large arrays start on whole cache lines; padding small ones would add up.
        span.offsets.push_back(round_up(end, bytes < 16 * kib ? 16 : Arena::alignment));
        end = span.offsets.back() + bytes;
      };
      is_16_bit_float(type) ? place() : span.offsets.push_back(-1);
      averages ? place() : span.offsets.push_back(-1);
      for (std::size_t slot = 0; slot < groups.slots_of(id).size(); ++slot) place();
    }
  }
  return end;
}

void Shard::sort_into_runs(const Groups& groups) {
  const auto kind_of = [&](const DensePiece& dense) {
    return std::tuple(groups.rule_of(dense.piece.tensor).rule, dense.piece.type, dense.block.type,
                      dense.block.staged);
  };
  std::ranges::reverse(blocks_);
  if (!std::ranges::is_sorted(blocks_, {}, kind_of)) std::ranges::stable_sort(blocks_, {}, kind_of);
  for (std::int64_t index = 0; index < std::ssize(blocks_); ++index) {
    const auto kind = kind_of(blocks_[index]);
    if (index == 0 || kind != kind_of(blocks_[index - 1]))
      runs_.push_back({std::get<0>(kind), {index}});
    runs_.back().blocks.end = index + 1;
  }
}

void Shard::cut_blocks(const Groups& groups) {
  const auto is_fused = [&](TensorId id) {
    return model_.storage[id].spec->dense() && !groups.is_custom(id);
  };
  const std::vector<Piece> fused = pieces(is_fused);
  blocks_.reserve(fused.size());
  for (const Piece& piece : fused) {
    const std::int64_t first =
        (advance(piece.values, 0) - advance(model_.storage[piece.tensor].values, 0)) /
        size_of(piece.type);
    blocks_.push_back({piece, model_.layout.block_at(piece.tensor, first)});
  }
  sort_into_runs(groups);
  device_blocks_ = {model_.device(), blocks_, "bookkeeping"};
}

std::vector<Piece> Shard::pieces(const std::function<bool(TensorId)>& wanted) const {
  std::vector<Piece> result;
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    if (!wanted(id)) continue;
    for (const Span& span : spans_[id]) {
      for (std::int64_t skip = 0; skip < span.count; skip += block_elements)
        result.push_back(piece_of(id, span, skip, std::min(block_elements, span.count - skip)));
    }
  }
  return result;
}

void* Shard::locate(TensorId id, const Span& span, std::size_t array) const {
  if (array < span.offsets.size() && span.offsets[array] >= 0)
    return memory_.get() + span.offsets[array];
  const Stored& tensor = model_.storage[id];
  return array == master ? advance(tensor.values, span.first * size_of(tensor.spec->type))
                         : nullptr;
}

Piece Shard::piece_of(TensorId id, const Span& span, std::int64_t skip, std::int64_t count) const {
  const Stored& tensor = model_.storage[id];
  const DType type = tensor.spec->type;
  const auto state = [&](std::size_t array) -> void* {
    void* const start = locate(id, span, array);
    return start == nullptr ? nullptr : advance(start, skip * size_of(wide_type(type)));
  };
  std::array<void*, AllRules::max_slots> slots{};
  for (std::size_t slot = 0; slot < slots.size(); ++slot) slots[slot] = state(first_slot + slot);
  return {.values = advance(tensor.values, (span.first + skip) * size_of(type)),
          .master = state(master),
          .average = state(average),
          .slots = slots,
          .count = count,
          .tensor = id,
          .type = type};
}

std::vector<Range> Shard::replicated_masters(int root) const {
  std::vector<Range> ranges;
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const TensorSpec& spec = *model_.storage[id].spec;
    if (!is_16_bit_float(spec.type) || (sharded_ && spec.dense())) continue;
    for (const Span& span : spans_[id]) {
      ranges.push_back({memory_.get() + span.offsets[master], span.count * size_of(f32), root});
    }
  }
  return ranges;
}

void Shard::describe(TensorId id, int array, SavedArray& saved) const {
  const Stored& tensor = model_.storage[id];
  const bool divided = sharded_ && tensor.spec->dense() && tensor.count > 0;
  saved.type = wide_type(tensor.spec->type);
  saved.distribution = divided ? Distribution::sharded : Distribution::replicated;
  saved.extents.clear();
  for (const Span& span : spans_[id])
    saved.extents.push_back({span.first, span.count, locate(id, span, array)});
  if (!divided && saved.extents.empty()) saved.extents.emplace_back();
}

}  // namespace lockstep::detail::inline optimizer
