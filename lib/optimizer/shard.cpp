#include "optimizer/shard.hpp"

#include "base/text.hpp"

namespace lockstep::detail::inline optimizer {

Shard::Shard(const Model& model, const Groups& groups, bool sharded)
    : model_(model), sharded_(sharded), spans_(model.storage.size()) {
  find_spans();
  const std::int64_t bytes = lay_out(groups);
  Agreement& agreement = model.team.agreement();
  agreement.agree([&] { require_room(bytes); });
  agreement.agree([&] {
    memory_ = model.device().allocate(bytes, "optimizer state");
    cut_pieces(groups);
  });
}

void Shard::find_spans() {
  const std::vector<Block>& blocks = model_.layout.blocks();
  for (std::int64_t index = 0; index < std::ssize(blocks); ++index) {
    if (sharded_ && blocks[index].owner != model_.team.rank()) continue;
    std::vector<Span>& spans = spans_[blocks[index].tensor];
    const std::int64_t first = blocks[index].first;
    if (spans.empty() || spans.back().first + spans.back().count != first)
      spans.push_back({first, 0});
    spans.back().count += blocks[index].count;
  }
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const Stored& tensor = model_.storage[id];
    if (tensor.spec->kind == TensorKind::table) spans_[id] = {{0, tensor.count}};
  }
}

std::int64_t Shard::lay_out(const Groups& groups) {
  std::int64_t end = 0;
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const DType type = model_.storage[id].spec->type;
    for (Span& span : spans_[id]) {
      const auto place = [&] {
        const std::int64_t bytes = span.count * size_of(wide_type(type));
        // Large arrays start on whole cache lines; padding small ones would add up.
        span.offsets.push_back(round_up(end, bytes < 16 * kib ? 16 : Arena::alignment));
        end = span.offsets.back() + bytes;
      };
      is_16_bit_float(type) ? place() : span.offsets.push_back(-1);
      for (std::size_t slot = 0; slot < AllRules::slots(groups.rule_of(id)).size(); ++slot) place();
    }
  }
  return end;
}

// The host would hand out more memory than it has, and kill the job once training had touched it.
void Shard::require_room(std::int64_t bytes) const {
  Device& device = model_.device();
  const int sharers = device.space() == Space::host ? model_.team.topology().node.size() : 1;
  const std::int64_t room = device.free_bytes() / sharers;
  if (bytes <= room) return;
  fail(ErrorCode::out_of_memory,
       "the optimizer state needs {} on this rank, and {} is free. Plain SGD keeps none, and "
       "sharding divides that of dense parameters among the ranks.",
       describe_bytes(bytes), describe_bytes(room));
}

void Shard::sort_into_runs(const Groups& groups) {
  const auto kind_of = [&](const DensePiece& dense) {
    return std::tuple(groups.rule_of(dense.piece.tensor).rule, dense.piece.type, dense.block.type,
                      dense.block.staged);
  };
  std::ranges::reverse(blocks_);
  std::ranges::stable_sort(blocks_, {}, kind_of);
  for (std::int64_t index = 0; index < std::ssize(blocks_); ++index) {
    const auto kind = kind_of(blocks_[index]);
    if (index == 0 || kind != kind_of(blocks_[index - 1]))
      runs_.push_back({std::get<0>(kind), {index}});
    runs_.back().blocks.end = index + 1;
  }
}

void Shard::cut_pieces(const Groups& groups) {
  std::vector<Piece> mastered;
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const TensorSpec& spec = *model_.storage[id].spec;
    const bool has_master = is_16_bit_float(spec.type);
    if (!spec.dense() && !has_master) continue;
    for (const Span& span : spans_[id]) {
      for (std::int64_t skip = 0; skip < span.count; skip += block_elements) {
        const Piece piece = piece_of(id, span, skip, std::min(block_elements, span.count - skip));
        if (spec.dense()) blocks_.push_back({piece, model_.layout.block_at(id, span.first + skip)});
        if (has_master) mastered.push_back(piece);
      }
    }
  }
  sort_into_runs(groups);
  device_blocks_ = {model_.device(), blocks_, "bookkeeping"};
  mastered_ = {model_.device(), mastered, "bookkeeping"};
}

Piece Shard::piece_of(TensorId id, const Span& span, std::int64_t skip, std::int64_t count) const {
  const Stored& tensor = model_.storage[id];
  const DType type = tensor.spec->type;
  const std::int64_t wide = size_of(wide_type(type));
  const auto state = [&](std::size_t array) {
    return memory_.get() + span.offsets[array] + (skip * wide);
  };
  std::array<void*, AllRules::max_slots> slots{};
  for (std::size_t array = first_slot; array < span.offsets.size(); ++array)
    slots[array - first_slot] = state(array);
  void* const values = advance(tensor.values, (span.first + skip) * size_of(type));
  return {.values = values,
          .master = is_16_bit_float(type) ? state(master) : values,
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
  for (const Span& span : spans_[id]) {
    saved.extents.push_back({span.first, span.count, memory_.get() + span.offsets[array]});
  }
  if (!divided && saved.extents.empty()) saved.extents.emplace_back();
}

}  // namespace lockstep::detail::inline optimizer
