#pragma once

#include "model/arena.hpp"
#include "model/statistics.hpp"
#include "model/tensor_spec.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail::inline model {

/// Where one tensor lives.
struct Stored {
  const TensorSpec* spec;
  std::int64_t count;
  void* values = nullptr;
  void* gradient = nullptr;

  // The rest is for parameters.
  int parameter = -1;  ///< Its place in `Storage::parameters`.
  /// Whether the ranks add it up in a wide array of the library's, and not in the gradient itself.
  bool staged = false;
  /// Whether a rank keeps its earlier grains in partial sums, and not in the gradient itself.
  bool has_partial_sums = false;
  /// The elements for which the library's arrays have room: `count`, and any padding for pages.
  std::int64_t span = count;
  /// Whether, on every rank, its values or its gradient come next after those of the parameter
  /// before it, with at most padding of the library's between them.
  bool values_follow = false;
  bool gradient_follows = false;
};

/// Consecutive parameters that are stored and reduced alike. No bucket spans two sections.
struct Section {
  std::span<const TensorId> tensors;
  /// Whether it is padded so that no block crosses a multiple of `block_elements`, and so that the
  /// ranks can have equally many such pages. NCCL's reduce-scatter and all-gather need equal parts.
  bool paged = false;
};

/// A replica's memory: the caller's where it is adopted, and otherwise a few flat allocations.
class Storage {
 public:
  /// Collective. The tensors must outlive it.
  Storage(TeamState& team, const std::vector<Tensor>& tensors, const ReplicaOptions& options);

  [[nodiscard]] int size() const { return static_cast<int>(tensors_.size()); }
  [[nodiscard]] const Stored& operator[](TensorId id) const { return tensors_[id]; }
  /// The parameters that have any elements, section by section. Those that are staged come first,
  /// and so do those that have partial sums.
  [[nodiscard]] const std::vector<TensorId>& parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<Section>& sections() const { return sections_; }

  /// The library's gradients, which end with the statistics.
  [[nodiscard]] const Allocation& gradients() const { return gradients_; }
  [[nodiscard]] StepStatistics statistics() const { return statistics_; }
  /// Room for the statistics in f32, padded up to the first of the library's gradients.
  [[nodiscard]] Range encoded_statistics() const { return encoded_statistics_; }
  /// Whether the ranks of the node can address all of each other's parameters, or gradients.
  [[nodiscard]] bool values_shared() const { return values_.shared; }
  [[nodiscard]] bool gradients_shared() const { return gradients_shared_; }

 private:
  void choose_staging(const ReplicaOptions& options);
  void cut_sections(const ReplicaOptions& options);
  /// Leaves the section as it is if pages would waste too much.
  void cut_into_pages(Section& section, int ranks);
  void place_values(TeamState& team);
  void place_gradients(TeamState& team, const ReplicaOptions& options);
  void find_adjacent_gradients(TeamState& team);

  std::vector<Stored> tensors_;
  std::vector<TensorId> parameters_;
  std::vector<Section> sections_;
  Allocation values_;
  Memory other_values_;
  Allocation gradients_;
  bool gradients_shared_ = false;
  StepStatistics statistics_{};
  Range encoded_statistics_;
};

/// Whether grains add up in the gradient whatever its type. A reproducible sum cannot do so, since
/// its rounding would then depend on how many grains each rank has.
inline bool accumulates_in_place(const ReplicaOptions& options) {
  return options.accumulation == Accumulation::in_place && !options.reproducible;
}

}  // namespace lockstep::detail::inline model
