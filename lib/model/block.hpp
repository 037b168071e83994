#pragma once

#include "device/numbers.hpp"

namespace lockstep::detail::inline model {

/// Up to `block_elements` consecutive elements of one parameter.
struct Block {
  void* gradient;  ///< What the caller adds to.
  void* sum;       ///< What is reduced, in the wide type: the gradient itself, unless it is staged.
  int count;
  int tensor;
  int owner;   ///< The rank that sums it, where ranks take slices, and that has its shard.
  DType type;  ///< Of the gradient.

  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool staged() const { return gradient != sum; }
};

}  // namespace lockstep::detail::inline model
