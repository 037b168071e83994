#pragma once

#include "device/addend.hpp"
#include "model/block.hpp"

namespace lockstep::detail::inline reduce {

/// Tells kernels where to find a grain or a sum, block by block.
struct Sums {
  enum class Place {
    gradients,  ///< Every block is in its gradient, or in the memory that was handed over for it.
    staged,     ///< Staged blocks are in `wide`, and the others in their gradients.
    shard,      ///< The same, but `wide` holds only this rank's own blocks.
    partial,    ///< Every block is in `wide`.
  };
  Place place = Place::gradients;
  std::byte* wide = nullptr;
  std::int64_t origin = 0;        ///< The offset that the start of `wide` stands for.
  void* const* handed = nullptr;  ///< If not null: for each parameter, its memory or null.
  double factor = 1;              ///< Of what is in a gradient or was handed over.

  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool is_wide(const Block& block) const {
    return place == Place::partial || (block.staged && place != Place::gradients);
  }

  /// Only the gradient is cleared once it has been read, since the caller adds to it. Each step
  /// overwrites the wide arrays.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE Addend of(const Block& block) const {
    if (is_wide(block)) {
      return {wide + (place == Place::shard ? block.shard_offset : block.offset - origin),
              wide_type(block.type)};
    }
    void* const given = handed == nullptr ? nullptr : handed[block.parameter];
    if (given == nullptr) return {block.gradient, block.type, factor, true};
    Addend part{given, block.type, factor};
    with_float_type(block.type, [&]<class T>() { part.data = as<T>(given) + block.first; });
    return part;
  }
};

}  // namespace lockstep::detail::inline reduce
