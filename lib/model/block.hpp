#pragma once

#include "device/numbers.hpp"

namespace lockstep::detail::inline model {

/// Up to `block_elements` consecutive elements of one parameter.
struct Block {
  void* gradient;      ///< What the caller adds to.
  std::int64_t first;  ///< Its first element within the tensor.
  /// In bytes, within an array that holds every block in the wide type.
  std::int64_t offset;
  /// Likewise, within one that holds only the staged blocks of its owner.
  std::int64_t shard_offset;
  int count;
  int padding;  ///< The unused elements that follow it in the first of those arrays.
  int tensor;
  int parameter;  ///< The tensor's place in `Storage::parameters`.
  int owner;      ///< The rank that sums it, where ranks take slices, and that has its shard.
  DType type;     ///< Of the gradient.
  bool staged;    ///< See `Stored::staged`.
};

}  // namespace lockstep::detail::inline model
