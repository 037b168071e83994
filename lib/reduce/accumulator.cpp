#include "reduce/accumulator.hpp"

#include "reduce/gradient_kernels.hpp"
#include "reduce/statistics_kernels.hpp"

namespace lockstep::detail::inline reduce {

Accumulator::Accumulator(const Model& model, SumMemory& sums)
    : model_(model), sums_(sums), handed_over_(model), known_has_gradient_(model.storage.size()) {
  model.team.agreement().agree(
      [&] { has_gradient_ = {model.device(), model.storage.size(), "bookkeeping"}; });
}

bool Accumulator::has_graphs() {
  has_graphs_ = has_graphs_ || model_.device().capturing(model_.stream());
  return has_graphs_;
}

void Accumulator::add_statistics(double weight, double loss,
                                 std::span<const std::uint8_t> has_gradient) {
  if (!has_gradient.empty() &&
      (has_graphs() || !std::ranges::equal(has_gradient, known_has_gradient_))) {
    model_.kernels().write(has_gradient_.data(), has_gradient.data(), std::ssize(has_gradient),
                           model_.stream());
    known_has_gradient_.assign(has_gradient.begin(), has_gradient.end());
  }
  const AccumulateStatistics kernel{
      .statistics = model_.storage.statistics(),
      .history = model_.history.data(),
      .weight = weight,
      .host_loss = loss,
      .loss_factor = model_.options.grain == Reduction::mean ? weight : 1,
      .has_gradient = has_gradient_.data(),
      .tensors = std::ssize(has_gradient)};
  model_.kernels().launch(kernel, 1, model_.stream());
}

double Accumulator::factor(const Contribution& own) const {
  return model_.options.grain == Reduction::mean ? own.last_weight : 1;
}

int Accumulator::slots_for(Run grains) const {
  if (grains.count <= 0) return 0;
  if (model_.options.reproducible) return slot_of_last(grains) + 1;
  return model_.layout.with_partial_sums().size() > 0 ? 1 : 0;
}

void Accumulator::reserve(Run so_far) {
  if (const int slots = slots_for(so_far); slots > 0) std::ignore = sums_.slot(slots - 1);
}

void Accumulator::add_gradients(const Contribution& so_far, double next_weight) {
  const Stream stream = model_.stream();
  const BlockRange stored = model_.layout.with_partial_sums();
  store(stored, so_far, stream);
  // Means that add up in the gradient count in units of the current grain's weight.
  const double last = factor(so_far);
  const double ratio = last == 0 ? 0
                                 : in_default_arithmetic(std::divides<>(), last,
                                                         factor({.last_weight = next_weight}));
  add_in_place({stored.end, model_.blocks.size()}, so_far, ratio, stream);
  handed_over_.forget();
  if (!model_.options.reproducible) return;
  const PartialSums statistics = sums_.partial_sums(model_.layout.statistics());
  add_statistics_sums(statistics.merge_and_store(so_far.grains, statistics.home), stream);
}

void Accumulator::store(BlockRange blocks, const Contribution& so_far, Stream stream) {
  if (blocks.size() == 0) return;
  add_wide(blocks, so_far, {Sums::Place::partial, sums_.slot(slots_for(so_far.grains) - 1)},
           stream);
}

void Accumulator::add_wide(BlockRange blocks, const Contribution& so_far, Sums into,
                           Stream stream) {
  AccumulateWide kernel{
      .blocks = model_.blocks.data() + blocks.first,
      .grain = {.handed = handed_over_.publish(blocks, stream), .factor = factor(so_far)},
      .into = into};
  const Run grains = so_far.grains;
  for (int slot = slots_for({grains.first, grains.count - 1}) - 1;
       slot >= 0 && slot + 1 >= slots_for(grains); --slot) {
    kernel.partial_sums[kernel.partial_sum_count++] = sums_.slot(slot);
  }
  const bool is_there_already = !into.is_wide(model_.layout.blocks()[blocks.first]) &&
                                kernel.partial_sum_count == 0 && kernel.grain.handed == nullptr &&
                                kernel.grain.factor == 1;
  if (!is_there_already) model_.kernels().launch(kernel, blocks.size(), stream);
}

void Accumulator::add_in_place(BlockRange blocks, const Contribution& so_far, double factor,
                               Stream stream) {
  const Sums grain{.handed = handed_over_.publish(blocks, stream), .factor = factor};
  if (grain.handed == nullptr && factor == 1) return;
  const bool holds_earlier_grains =
      so_far.grains.count > 1 && blocks.first >= model_.layout.with_partial_sums().end;
  model_.kernels().launch(
      AccumulateInPlace{model_.blocks.data() + blocks.first, grain, holds_earlier_grains},
      blocks.size(), stream);
}

void Accumulator::add_last(const Bucket& bucket, const Contribution& own, Stream stream) {
  if (own.grains.count == 0 && !bucket.staged) return;
  if (&bucket == &model_.layout.statistics()) {
    if (!model_.options.reproducible) return;
    const PartialSums statistics = sums_.partial_sums(bucket);
    return add_statistics_sums(statistics.merge_last(own.grains, statistics.home), stream);
  }
  if (bucket.has_partial_sums) return add_wide(bucket.blocks, own, sums_.operands(bucket), stream);
  add_in_place(bucket.blocks, own, bucket.staged ? 1 : factor(own), stream);
  if (!bucket.staged) return;
  const AccumulateWide kernel{.blocks = model_.blocks.data() + bucket.blocks.first,
                              .grain = {.factor = factor(own)},
                              .into = sums_.operands(bucket)};
  model_.kernels().launch(kernel, bucket.blocks.size(), stream);
}

bool Accumulator::is_all_in_gradients(const Contribution& own) const {
  return slots_for({own.grains.first, own.grains.count - 1}) == 0;
}

Sums Accumulator::in_gradients(const Contribution& own, Stream stream) {
  const BlockRange all{0, model_.blocks.size()};
  if (own.grains.count <= 1)
    return {.handed = handed_over_.publish(all, stream), .factor = factor(own)};
  add_in_place(all, own, 1, stream);
  return {.factor = factor(own)};
}

void Accumulator::add_statistics_sums(std::span<const Addition> additions, Stream stream) {
  model_.kernels().add(additions, model_.layout.statistics().bytes / size_of(f64), f64, stream);
}

}  // namespace lockstep::detail::inline reduce
