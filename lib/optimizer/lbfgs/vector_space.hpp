#pragma once

#include "base/saveable.hpp"
#include "optimizer/lbfgs/vector_kernels.hpp"
#include "step/judge.hpp"

namespace lockstep::detail::inline optimizer {

/// Vectors with an element for each of a replica's parameters, of which this rank keeps the blocks
/// that it owns. No result depends on the number of ranks.
class VectorSpace {
 public:
  using Vector = std::byte*;

  /// Collective.
  explicit VectorSpace(const Model& model);

  /// Collective. Makes `count` vectors of zeros, which last as long as this does.
  std::vector<Vector> allocate(std::int64_t count);
  /// A parameter's part of a vector, as a checkpoint has it.
  [[nodiscard]] SavedArray part_of(Vector vector, TensorId id, std::string slot) const;

  /// Runs a kernel on this rank's blocks, which it fills in.
  void launch(auto kernel) const {
    kernel.blocks = blocks_.data();
    model_.kernels().launch(kernel, blocks_.size(), model_.stream());
  }
  /// Collective. The same for a kernel that measures its blocks. Waits for the replica's stream,
  /// and returns the measures of all ranks' blocks.
  std::span<const Measures> measure(auto kernel) const {
    model_.device().zero(measures_.data(), measures_.bytes(), model_.stream());
    kernel.measures = measures_.data();
    launch(kernel);
    return allgather_measures();
  }

  void fill(Vector vector, TensorId id, double number) const;
  /// Takes a step's gradient into a vector, and leaves every gradient zero.
  void take_gradient(Vector vector, const Reduced& reduced, DeviceVerdict verdict) const;

 private:
  [[nodiscard]] std::span<const Measures> allgather_measures() const;

  const Model& model_;
  std::vector<VectorBlock> host_blocks_;
  std::vector<BlockRange> blocks_of_;  ///< For each tensor, its part of `blocks_`.
  std::int64_t vector_bytes_ = 0;
  DeviceArray<VectorBlock> blocks_;
  DeviceArray<PlacedBlock> sums_;
  DeviceArray<Measures> measures_;
  Memory host_measures_;
  std::vector<Memory> vectors_;
};

/// Each measure's sum over the blocks.
Measures total(std::span<const Measures> blocks);

}  // namespace lockstep::detail::inline optimizer
