// Rectangular parts of row-major arrays, and copies of them between layouts.
#pragma once

#include "device/device.hpp"

namespace lockstep::detail::inline checkpoint {

/// Consecutive elements in row-major order, from `begin` up to but not including `end`.
struct ElementRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

/// The elements of an array whose index on each axis is one of the `count` from `first`.
struct IndexBox {
  Shape first;
  Shape count;
};

std::int64_t volume(const IndexBox& box);
/// The elements that both boxes have. If there are none, some `count` is 0.
IndexBox intersection(const IndexBox& a, const IndexBox& b);

/// The elements of `box` that lie in `range` of an array of shape `global`. A box has the same
/// order as its array, so they are consecutive among the box's own, and the result counts those.
ElementRange part_in_range(const IndexBox& box, const Shape& global, ElementRange range);

/// For each axis of a row-major array, the number of elements from one index to the next.
Shape strides_of(const Shape& shape);
std::int64_t offset_of(const Shape& index, const Shape& strides);

/// Where a box lies in memory: its element with index `i`, counted from the box's own corner, is
/// element `offset + offset_of(i, strides)` of `data`. The offset is negative if the memory holds
/// only a later part of the box.
struct BoxMemory {
  void* data = nullptr;
  Shape strides;
  std::int64_t offset = 0;
  bool read_soon = false;  ///< Whether it is a small buffer that should stay in the cache.
};

/// A buffer that holds `part` of a box and nothing else.
BoxMemory packed(void* data, const Shape& count, ElementRange part);

/// Copies `part` of a box with `count` elements of `width` bytes on each axis.
void copy_box(Device& device, const BoxMemory& to, const BoxMemory& from, const Shape& count,
              ElementRange part, std::int64_t width, Stream stream);

}  // namespace lockstep::detail::inline checkpoint
