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
  void* sum = nullptr;  ///< The gradient itself, unless that is staged: see `Block`.
  /// Whether, on every rank, its values or its sum come next after those of the parameter before it
  /// in `Storage::parameters`, with at most padding of the library's between them.
  bool values_follow = false;
  bool sum_follows = false;
};

/// A replica's memory: the caller's where it is adopted, and otherwise a few flat allocations.
class Storage {
 public:
  /// Collective. The tensors must outlive it.
  Storage(TeamState& team, const std::vector<Tensor>& tensors, const ReplicaOptions& options);

  [[nodiscard]] int size() const { return static_cast<int>(tensors_.size()); }
  [[nodiscard]] const Stored& operator[](TensorId id) const { return tensors_[id]; }
  /// The parameters that have any elements: those summed in f32, then those in f64.
  [[nodiscard]] const std::vector<TensorId>& parameters() const { return parameters_; }

  /// The library's sums, which end with the statistics.
  [[nodiscard]] Range sums() const { return sums_; }
  [[nodiscard]] StepStatistics statistics() const { return statistics_; }
  /// Room for the statistics in f32, padded up to the first of the library's sums.
  [[nodiscard]] Range encoded_statistics() const { return encoded_statistics_; }
  /// Whether the ranks of the node can address all of each other's parameters, or sums.
  [[nodiscard]] bool values_shared() const { return values_.shared; }
  [[nodiscard]] bool sums_shared() const { return sums_shared_; }

 private:
  void place_values(TeamState& team);
  void place_gradients(TeamState& team, const ReplicaOptions& options);
  void find_adjacent_sums(TeamState& team);

  std::vector<Stored> tensors_;
  std::vector<TensorId> parameters_;
  Allocation values_;
  Memory other_values_;
  Allocation sum_memory_;
  Memory staged_gradients_;
  Range sums_;
  bool sums_shared_ = false;
  StepStatistics statistics_{};
  Range encoded_statistics_;
};

}  // namespace lockstep::detail::inline model
