#pragma once

#include "reduce/reducer.hpp"

namespace lockstep::detail::inline reduce {

/// What one rank brings to a step.
struct Contribution {
  Run grains;              ///< Empty if it has none.
  double last_weight = 0;  ///< Of the last grain, whose gradients are accumulated bucket by bucket.
  double weight = 0;       ///< Of all the grains.
  bool captured = false;   ///< Whether the grains began inside the capture of a graph.
};

/// Adds a rank's grains into its sums and statistics. Most gradients are their own sums, and need
/// nothing. Staged ones are added into an f32 or f64 array, and a reproducible step keeps a partial
/// sum for each complete subtree of grains.
class Accumulator {
 public:
  explicit Accumulator(const Model& model);

  [[nodiscard]] const PartialSums& partial_sums() const { return partial_sums_; }
  /// Whether any step so far has been captured in a graph, this one included.
  bool has_graphs();

  /// Adds a grain's weight and loss. `has_gradient` has a flag for each tensor if the grain is this
  /// rank's last, and is otherwise empty.
  void add_statistics(double weight, double loss, std::span<const std::uint8_t> has_gradient);
  /// Adds the gradients of the last of `so_far`'s grains, to make room for another grain.
  void add_gradients(const Contribution& so_far);
  /// Adds one bucket of this rank's last grain, just before it is reduced.
  void add_last(const Bucket& bucket, const Contribution& own, Stream stream);

 private:
  void add_staged(std::int64_t first_block, std::int64_t end_block, double weight, Stream stream);
  void add(const Bucket& bucket, std::span<const Addition> additions, Stream stream);

  const Model& model_;
  PartialSums partial_sums_;
  std::vector<Memory> slots_;
  DeviceArray<bool> has_gradient_;
  /// A host copy of `has_gradient_`, to skip writes that change nothing. It is not trusted once a
  /// graph exists, because replays write `has_gradient_` too.
  std::vector<std::uint8_t> known_has_gradient_;
  bool has_graphs_ = false;
};

}  // namespace lockstep::detail::inline reduce
