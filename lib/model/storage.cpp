#include "model/storage.hpp"

#include "base/access.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline model {
namespace {

/// Whether a gradient is summed in a second, wide array of the library's. Reproducible sums and
/// compression need all sums in one allocation.
bool is_staged(const TensorSpec& spec, const ReplicaOptions& options) {
  const bool needs_flat = options.reproducible || options.compress != Compression::none;
  return is_16_bit_float(spec.gradient_type) || options.grain == Reduction::mean ||
         (spec.gradient && needs_flat);
}

std::int64_t sum_bytes(const Stored& tensor) {
  return tensor.count * size_of(wide_type(tensor.spec->type));
}

bool has_adopted_sum(const Stored& tensor) { return tensor.spec->gradient == tensor.sum; }

}  // namespace

Storage::Storage(TeamState& team, const std::vector<Tensor>& tensors,
                 const ReplicaOptions& options) {
  for (const Tensor& tensor : tensors) {
    const TensorSpec& spec = *Access::state(tensor);
    if (spec.dense() && spec.count() > 0) parameters_.push_back(size());
    tensors_.push_back(
        {&spec, spec.count(), spec.values.value_or(nullptr), spec.gradient.value_or(nullptr)});
  }
  std::ranges::stable_partition(parameters_,
                                [&](int id) { return tensors_[id].spec->type != f64; });
  place_values(team);
  place_gradients(team, options);
  find_adjacent_sums(team);
}

void Storage::place_values(TeamState& team) {
  // Ranks may differ in what they adopt, and the transport's memory must be alike on all.
  const auto adopted = [&](TensorId id) { return tensors_[id].spec->values.has_value(); };
  const bool pooled =
      team.agreement().allreduce(std::ranges::any_of(parameters_, adopted) ? 1 : 0, MPI_MAX) == 0;
  if (pooled && !parameters_.empty()) {
    Arena pool;
    for (const TensorId id : parameters_) {
      pool.add(tensors_[id].values, tensors_[id].spec->bytes());
      tensors_[id].values_follow = true;
    }
    values_ = team.allocate(pool.bytes(), "values");
    pool.place(values_.memory);
  }
  Arena rest;
  for (Stored& tensor : tensors_) {
    if (tensor.values == nullptr) rest.add(tensor.values, tensor.spec->bytes());
  }
  team.agreement().agree([&] { other_values_ = team.device().allocate(rest.bytes(), "values"); });
  rest.place(other_values_);
}

void Storage::place_gradients(TeamState& team, const ReplicaOptions& options) {
  Arena sums;
  Arena staged;
  const std::int64_t entries = StepStatistics::size_for(size());
  encoded_statistics_.bytes =
      round_up(StepStatistics::encoded_size_for(size()) * size_of(f32), Arena::alignment);
  sums.add(encoded_statistics_.data, encoded_statistics_.bytes);
  for (const TensorId id : parameters_) {
    Stored& tensor = tensors_[id];
    const std::int64_t bytes = tensor.count * size_of(tensor.spec->gradient_type);
    const bool stages = is_staged(*tensor.spec, options);
    if (stages || !tensor.spec->gradient) sums.add(tensor.sum, sum_bytes(tensor));
    if (tensor.spec->gradient) {
      team.device().zero(tensor.gradient, bytes, options.stream);
    } else if (stages) {
      staged.add(tensor.gradient, bytes);
    }
  }
  void* statistics = nullptr;
  sums.add(statistics, entries * size_of(f64));

  sum_memory_ = team.allocate(sums.bytes(), "gradients");
  team.agreement().agree(
      [&] { staged_gradients_ = team.device().allocate(staged.bytes(), "gradients"); });
  sums.place(sum_memory_.memory);
  staged.place(staged_gradients_);
  statistics_ = {static_cast<double*>(statistics)};
  sums_ = {.data = sum_memory_.memory.get(), .bytes = sums.bytes(), .shared = sum_memory_.shared};

  sums_shared_ = sum_memory_.shared;
  for (const TensorId id : parameters_) {
    Stored& tensor = tensors_[id];
    if (tensor.gradient == nullptr) tensor.gradient = tensor.sum;
    if (tensor.sum == nullptr) tensor.sum = tensor.gradient;
    sums_shared_ = sums_shared_ && !has_adopted_sum(tensor);
  }
}

void Storage::find_adjacent_sums(TeamState& team) {
  if (parameters_.empty()) return;
  // Gradients that touch may still be two allocations, which no CUDA copy may span.
  const bool copied = team.device().space() == Space::device && !team.transport().queues();
  std::vector<std::int64_t> follows(parameters_.size());
  for (std::size_t i = 1; i < parameters_.size(); ++i) {
    const Stored& before = tensors_[parameters_[i - 1]];
    const Stored& tensor = tensors_[parameters_[i]];
    const bool touches = !copied && advance(before.sum, sum_bytes(before)) == tensor.sum;
    const bool adopted = has_adopted_sum(tensor);
    follows[i] = adopted == has_adopted_sum(before) && (touches || !adopted) ? 1 : 0;
  }
  Monitor& monitor = team.monitor();
  follows = monitor.wait(monitor.comm().allreduce(follows, MPI_MIN)).values<std::int64_t>();
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    tensors_[parameters_[i]].sum_follows = follows[i] != 0;
  }
}

}  // namespace lockstep::detail::inline model
