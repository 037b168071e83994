#include "reduce/accumulator.hpp"

#include "reduce/statistics_kernels.hpp"

namespace lockstep::detail::inline reduce {

Accumulator::Accumulator(const Model& model)
    : model_(model),
      partial_sums_{as<std::byte>(model.storage.sums().data)},
      known_has_gradient_(model.storage.size()) {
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

void Accumulator::add_gradients(const Contribution& so_far) {
  if (model_.options.reproducible && slot_of_last(so_far.grains) == std::ssize(slots_)) {
    slots_.push_back(model_.device().allocate(model_.storage.sums().bytes, "reproducible sums"));
    partial_sums_.slots.push_back(slots_.back().get());
  }
  add_staged(0, model_.blocks.size(), so_far.last_weight, model_.stream());
  if (!model_.options.reproducible) return;
  const auto store = [&](const Bucket& bucket) {
    add(bucket, partial_sums_.merge_and_store(so_far.grains, bucket.ranges.front().data),
        model_.stream());
  };
  for (const Bucket& bucket : model_.layout.buckets()) {
    if (!model_.all_frozen(bucket)) store(bucket);
  }
  store(model_.layout.statistics());
}

void Accumulator::add_last(const Bucket& bucket, const Contribution& own, Stream stream) {
  if (own.grains.count == 0) return;
  add_staged(bucket.first_block, bucket.end_block, own.last_weight, stream);
  if (!model_.options.reproducible) return;
  add(bucket, partial_sums_.merge_last(own.grains, bucket.ranges.front().data), stream);
}

void Accumulator::add_staged(std::int64_t first_block, std::int64_t end_block, double weight,
                             Stream stream) {
  if (!model_.has_staged_gradients) return;
  const double factor = model_.options.grain == Reduction::mean ? weight : 1;
  model_.kernels().launch(AccumulateStaged{model_.blocks.data() + first_block, factor},
                          end_block - first_block, stream);
}

void Accumulator::add(const Bucket& bucket, std::span<const Addition> additions, Stream stream) {
  model_.kernels().add(additions, bucket.ranges.front().bytes / size_of(bucket.type), bucket.type,
                       stream);
}

}  // namespace lockstep::detail::inline reduce
