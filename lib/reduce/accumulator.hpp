#pragma once

#include "reduce/handed_over.hpp"
#include "reduce/sum_memory.hpp"

namespace lockstep::detail::inline reduce {

/// What one rank brings to a step.
struct Contribution {
  Run grains;              ///< Empty if it has none.
  double last_weight = 0;  ///< Of the last grain, whose gradients are accumulated bucket by bucket.
  double weight = 0;       ///< Of all the grains.
  bool captured = false;   ///< Whether the grains began inside the capture of a graph.
};

/// Adds up a rank's grains, with their weights, and their statistics.
///
/// Sums in f32 or f64, and all grains under in-place accumulation, add up in the gradient itself.
/// Other grains move to a partial sum when the next one begins: one for all of them, or in a
/// reproducible step one for each complete subtree. The last grain stays where it is until the
/// reduction needs it.
class Accumulator {
 public:
  /// Collective.
  Accumulator(const Model& model, SumMemory& sums);

  [[nodiscard]] HandedOver& handed_over() { return handed_over_; }
  /// Whether any step so far has been captured in a graph, this one included.
  bool has_graphs();

  /// Adds a grain's weight and loss. `has_gradient` has a flag for each tensor if the grain is this
  /// rank's last, and is otherwise empty.
  void add_statistics(double weight, double loss, std::span<const std::uint8_t> has_gradient);
  /// Takes the memory that `add_gradients` will need. If it throws, nothing has changed.
  void reserve(Run so_far);
  /// Adds the gradients of the last of `so_far`'s grains, to make room for one of `next_weight`.
  void add_gradients(const Contribution& so_far, double next_weight);

  /// Puts this rank's term of a bucket into the bucket's operands, just before it is reduced.
  void add_last(const Bucket& bucket, const Contribution& own, Stream stream);
  /// Whether the gradients, or what was handed over for them, hold all of this rank's grains.
  [[nodiscard]] bool is_all_in_gradients(const Contribution& own) const;
  /// Takes the place of `add_last` for such grains, once a step. It adds a last grain that was
  /// handed over to any earlier ones, and returns where kernels find the sum.
  [[nodiscard]] Sums in_gradients(const Contribution& own, Stream stream);

  // For ranks that read each other's grains where they lie.

  /// What the last grain is multiplied by.
  [[nodiscard]] double factor(const Contribution& own) const;
  /// The partial sums that hold a run of grains.
  [[nodiscard]] int slots_for(Run grains) const;
  /// Adds the last of `so_far`'s grains to the partial sums.
  void store(BlockRange blocks, const Contribution& so_far, Stream stream);
  /// Brings what was handed over into the gradient, and multiplies that by `factor`.
  void add_in_place(BlockRange blocks, const Contribution& so_far, double factor, Stream stream);

 private:
  /// Sets `into` to the last of `so_far`'s grains, plus the partial sums that it completes.
  void add_wide(BlockRange blocks, const Contribution& so_far, Sums into, Stream stream);
  void add_statistics_sums(std::span<const Addition> additions, Stream stream);

  const Model& model_;
  SumMemory& sums_;
  HandedOver handed_over_;
  DeviceArray<bool> has_gradient_;
  /// A host copy of `has_gradient_`, to skip writes that change nothing. It is not trusted once a
  /// graph exists, because replays write `has_gradient_` too.
  std::vector<std::uint8_t> known_has_gradient_;
  bool has_graphs_ = false;
};

}  // namespace lockstep::detail::inline reduce
