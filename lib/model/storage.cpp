#include "model/storage.hpp"

#include "base/access.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline model {
namespace {

/// Elements of any type that fill whole multiples of the arenas' alignment.
constexpr std::int64_t aligned_elements = Arena::alignment / 2;
/// The most that pages may add to a section's memory and to its traffic.
constexpr std::int64_t most_waste_per_mille = 15;

}  // namespace

Storage::Storage(TeamState& team, const std::vector<Tensor>& tensors,
                 const ReplicaOptions& options) {
  tensors_.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const TensorSpec& spec = *Access::state(tensor);
    if (spec.dense() && spec.count() > 0) parameters_.push_back(size());
    tensors_.push_back(
        {&spec, spec.count(), spec.values.value_or(nullptr), spec.gradient.value_or(nullptr)});
  }
  choose_staging(options);
  cut_sections(options);
  const bool bucket_fits_a_page_a_rank = team.size() * checksum_block_bytes <= options.bucket_bytes;
  if (team.transport().kind() == TransportKind::nccl && team.size() > 1 && !options.reproducible &&
      bucket_fits_a_page_a_rank) {
    for (Section& section : sections_) cut_into_pages(section, team.size());
  }
  place_values(team);
  place_gradients(team, options);
  find_adjacent_gradients(team);
}

void Storage::choose_staging(const ReplicaOptions& options) {
  const bool in_place = accumulates_in_place(options);
  const bool compresses = options.compress != Compression::none;
  // Reproducible sums and compression need a bucket's sums in one stretch of memory.
  const bool needs_flat = options.reproducible || compresses;
  const auto needs_staging = [&](TensorId id) {
    const TensorSpec& spec = *tensors_[id].spec;
    return (is_16_bit_float(spec.gradient_type) && (!in_place || compresses)) ||
           (spec.gradient && needs_flat);
  };
  // If every tensor has partial sums, all are staged or none, so that one wide array can be both.
  const bool all_partial = options.reproducible || (options.grain == Reduction::mean && !in_place);
  const bool all_staged = all_partial && std::ranges::any_of(parameters_, needs_staging);
  for (const TensorId id : parameters_) {
    Stored& tensor = tensors_[id];
    tensor.staged = all_staged || needs_staging(id);
    tensor.has_partial_sums = all_partial || (tensor.staged && !in_place);
  }
}

void Storage::cut_sections(const ReplicaOptions& options) {
  const auto kind_of = [&](TensorId id) {
    const TensorSpec& spec = *tensors_[id].spec;
    // The order of the blocks is that of the norm's sum, so a reproducible run keeps it simple.
    if (options.reproducible) return std::tuple(false, wide_type(spec.type), wide_type(spec.type));
    return std::tuple(!tensors_[id].staged, spec.gradient_type, spec.type);
  };
  std::ranges::stable_sort(parameters_, {}, kind_of);
  for (auto first = parameters_.begin(); first != parameters_.end();) {
    const auto end = std::ranges::upper_bound(parameters_, kind_of(*first), {}, kind_of);
    sections_.push_back({{first, end}});
    first = end;
  }
  for (int place = 0; const TensorId id : parameters_) tensors_[id].parameter = place++;
}

void Storage::cut_into_pages(Section& section, int ranks) {
  std::vector<std::int64_t> starts;
  std::int64_t end = 0;
  std::int64_t elements = 0;
  for (const TensorId id : section.tensors) {
    const std::int64_t count = tensors_[id].count;
    const bool fits_the_page = (end % block_elements) + count <= block_elements;
    starts.push_back(fits_the_page ? end : round_up(end, block_elements));
    end = round_up(starts.back() + count, aligned_elements);
    elements += count;
  }
  starts.push_back(round_up(end, ranks * block_elements));
  section.paged = (starts.back() - elements) * 1000 <= most_waste_per_mille * elements;
  for (std::size_t i = 0; section.paged && i < section.tensors.size(); ++i)
    tensors_[section.tensors[i]].span = starts[i + 1] - starts[i];
}

void Storage::place_values(TeamState& team) {
  // Ranks may differ in what they adopt, and the transport's memory must be alike on all.
  const auto adopted = [&](TensorId id) { return tensors_[id].spec->values.has_value(); };
  const bool pooled =
      team.agreement().allreduce(std::ranges::any_of(parameters_, adopted) ? 1 : 0, MPI_MAX) == 0;
  if (pooled && !parameters_.empty()) {
    Arena pool;
    for (const TensorId id : parameters_) {
      pool.add(tensors_[id].values, tensors_[id].span * size_of(tensors_[id].spec->type));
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
  Arena arena;
  encoded_statistics_.bytes =
      round_up(StepStatistics::encoded_size_for(size()) * size_of(f32), Arena::alignment);
  arena.add(encoded_statistics_.data, encoded_statistics_.bytes);
  bool adopts = false;
  for (const TensorId id : parameters_) {
    Stored& tensor = tensors_[id];
    const std::int64_t element = size_of(tensor.spec->gradient_type);
    if (tensor.spec->gradient) {
      team.device().zero(tensor.gradient, tensor.count * element, options.stream);
      adopts = true;
    } else {
      arena.add(tensor.gradient, tensor.span * element);
    }
  }
  void* statistics = nullptr;
  arena.add(statistics, StepStatistics::size_for(size()) * size_of(f64));

  gradients_ = team.allocate(arena.bytes(), "gradients");
  arena.place(gradients_.memory);
  statistics_ = {static_cast<double*>(statistics)};
  gradients_shared_ = gradients_.shared && !adopts;
}

void Storage::find_adjacent_gradients(TeamState& team) {
  if (parameters_.empty()) return;
  // Gradients that touch may still be two allocations, which no CUDA copy may span.
  const bool copied = team.device().space() == Space::device && !team.transport().queues();
  std::vector<std::int64_t> follows(parameters_.size());
  for (std::size_t i = 1; i < parameters_.size(); ++i) {
    const Stored& before = tensors_[parameters_[i - 1]];
    const Stored& tensor = tensors_[parameters_[i]];
    const bool touches =
        !copied && advance(before.gradient, before.count * size_of(before.spec->gradient_type)) ==
                       tensor.gradient;
    const bool adopted = tensor.spec->gradient.has_value();
    follows[i] = adopted == before.spec->gradient.has_value() && (touches || !adopted) ? 1 : 0;
  }
  Monitor& monitor = team.monitor();
  follows = monitor.wait(monitor.comm().allreduce(follows, MPI_MIN)).values<std::int64_t>();
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    tensors_[parameters_[i]].gradient_follows = follows[i] != 0;
  }
}

}  // namespace lockstep::detail::inline model
