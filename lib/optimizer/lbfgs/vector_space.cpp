#include "optimizer/lbfgs/vector_space.hpp"

#include "optimizer/attachment.hpp"

namespace lockstep::detail::inline optimizer {

VectorSpace::VectorSpace(const Model& model) : model_(model), blocks_of_(model.storage.size()) {
  const std::vector<Block>& all = model.layout.blocks();
  std::vector<PlacedBlock> sums;
  for (std::int64_t index = 0; index < std::ssize(all); ++index) {
    const Block& block = all[index];
    if (block.owner != model.team.rank()) continue;
    const Stored& tensor = model.storage[block.tensor];
    const DType type = tensor.spec->type;
    BlockRange& range = blocks_of_[block.tensor];
    if (range.size() == 0) range.first = std::ssize(host_blocks_);
    host_blocks_.push_back({advance(tensor.values, block.first * size_of(type)), vector_bytes_,
                            index, block.count, block.tensor, type});
    range.end = std::ssize(host_blocks_);
    sums.push_back({block, vector_bytes_});
    vector_bytes_ += round_up(block.count * size_of(type), 16);
  }
  model.team.agreement().agree([&] {
    Device& device = model.device();
    blocks_ = {device, host_blocks_, "bookkeeping"};
    sums_ = {device, sums, "bookkeeping"};
    measures_ = {device, std::ssize(all), "bookkeeping"};
    host_measures_ = device.allocate_pinned(measures_.bytes(), "bookkeeping");
  });
}

std::vector<VectorSpace::Vector> VectorSpace::allocate(std::int64_t count) {
  Agreement& agreement = model_.team.agreement();
  // Even a rank that owns nothing tells one vector from another, and from none, by its address.
  const std::int64_t stride = round_up(vector_bytes_ + 1, Arena::alignment);
  agreement.agree([&] { require_room(model_, count * stride, "A shorter history needs less."); });
  agreement.agree(
      [&] { vectors_.push_back(model_.device().allocate(count * stride, "optimizer state")); });
  std::vector<Vector> vectors;
  vectors.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) vectors.push_back(vectors_.back().get() + (i * stride));
  return vectors;
}

SavedArray VectorSpace::part_of(Vector vector, TensorId id, std::string slot) const {
  const TensorSpec& spec = *model_.storage[id].spec;
  SavedArray array{.group = "optimizer",
                   .name = spec.name,
                   .slot = std::move(slot),
                   .type = spec.type,
                   .shape = spec.shape,
                   .distribution = Distribution::sharded};
  const BlockRange range = blocks_of_[id];
  for (const VectorBlock& block : std::span(host_blocks_).subspan(range.first, range.size())) {
    const std::int64_t first = model_.layout.blocks()[block.index].first;
    if (array.extents.empty() || array.extents.back().first + array.extents.back().count != first)
      array.extents.push_back({first, 0, vector + block.offset});
    array.extents.back().count += block.count;
  }
  return array;
}

void VectorSpace::fill(Vector vector, TensorId id, double number) const {
  const BlockRange range = blocks_of_[id];
  model_.kernels().launch(FillVector{blocks_.data() + range.first, vector, number}, range.size(),
                          model_.stream());
}

void VectorSpace::take_gradient(Vector vector, const Reduced& reduced,
                                DeviceVerdict verdict) const {
  const TakeGradients take{sums_.data(),           vector,          reduced.sums,
                           reduced.state.unscaled, verdict.verdict, verdict.used};
  model_.kernels().launch(take, sums_.size(), model_.stream());
  clear_others_gradients(model_, reduced);
}

// Each block is measured on one rank and is zero on the others, so the sum's order does not matter.
std::span<const Measures> VectorSpace::allgather_measures() const {
  TeamState& team = model_.team;
  model_.device().copy(host_measures_.get(), measures_.data(), measures_.bytes(), model_.stream());
  team.streams().wait_for(model_.stream());
  const Range range = {host_measures_.get(), measures_.bytes()};
  team.monitor().run(
      team.transport(Space::host).allreduce(Ranges(&range, 1), f64, Op::sum, nullptr));
  return {data_of<Measures>(host_measures_), static_cast<std::size_t>(measures_.size())};
}

Measures total(std::span<const Measures> blocks) {
  Measures sums{};
  for (const Measures& block : blocks) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += block[i];
  }
  return sums;
}

}  // namespace lockstep::detail::inline optimizer
