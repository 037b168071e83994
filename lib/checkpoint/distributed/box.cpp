#include "checkpoint/distributed/box.hpp"

#include <algorithm>
#include <numeric>

#include "base/shape.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// The number of elements of `box` that come before element `position` of the array.
std::int64_t elements_before(const IndexBox& box, const Shape& global, std::int64_t position) {
  std::int64_t in_box = volume(box);
  if (in_box == 0) return 0;
  std::int64_t in_array = element_count(global);
  std::int64_t before = 0;
  for (std::size_t axis = 0; axis < global.size(); ++axis) {
    in_array /= global[axis];
    in_box /= box.count[axis];
    const std::int64_t index = (position / in_array) - box.first[axis];
    before += std::clamp<std::int64_t>(index, 0, box.count[axis]) * in_box;
    if (index < 0 || index >= box.count[axis]) break;
    position %= in_array;
  }
  return before;
}

struct CopyAxis {
  std::int64_t count;
  std::int64_t to_stride;
  std::int64_t from_stride;
};

/// The axes of a copy, fastest first. Neighbours with no gap between them on either side are
/// merged, which makes rows as long as possible. There are at least two, and the first has
/// stride 1.
std::vector<CopyAxis> merged_axes(const BoxMemory& to, const BoxMemory& from, const Shape& count) {
  std::vector<CopyAxis> axes = {{1, 1, 1}};
  for (std::size_t axis = count.size(); axis-- > 0;) {
    if (count[axis] == 1) continue;
    CopyAxis& inner = axes.back();
    if (to.strides[axis] == inner.count * inner.to_stride &&
        from.strides[axis] == inner.count * inner.from_stride) {
      inner.count *= count[axis];
    } else {
      axes.push_back({count[axis], to.strides[axis], from.strides[axis]});
    }
  }
  if (axes.size() == 1) axes.push_back({1, axes[0].count, axes[0].count});
  return axes;
}

}  // namespace

std::int64_t volume(const IndexBox& box) {
  return std::accumulate(box.count.begin(), box.count.end(), std::int64_t{1}, std::multiplies<>());
}

IndexBox intersection(const IndexBox& a, const IndexBox& b) {
  IndexBox common = a;
  for (std::size_t axis = 0; axis < a.first.size(); ++axis) {
    const std::int64_t end = std::min(a.first[axis] + a.count[axis], b.first[axis] + b.count[axis]);
    common.first[axis] = std::max(a.first[axis], b.first[axis]);
    common.count[axis] = std::max<std::int64_t>(end - common.first[axis], 0);
  }
  return common;
}

ElementRange part_in_range(const IndexBox& box, const Shape& global, ElementRange range) {
  if (range.size() == 0) return {};
  return {elements_before(box, global, range.begin), elements_before(box, global, range.end)};
}

Shape strides_of(const Shape& shape) {
  Shape strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), std::int64_t{1},
                      std::multiplies<>());
  return strides;
}

std::int64_t offset_of(const Shape& index, const Shape& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

BoxMemory packed(void* data, const Shape& count, ElementRange part) {
  return {.data = data, .strides = strides_of(count), .offset = -part.begin, .read_soon = true};
}

void copy_box(Device& device, const BoxMemory& to, const BoxMemory& from, const Shape& count,
              ElementRange part, std::int64_t width, Stream stream) {
  const std::vector<CopyAxis> axes = merged_axes(to, from, count);
  const std::int64_t row = axes[0].count;
  // Each turn copies part of one row, or whole rows up to the end of their plane.
  for (std::int64_t position = part.begin; position < part.end;) {
    std::int64_t to_offset = to.offset;
    std::int64_t from_offset = from.offset;
    for (std::int64_t rest = position; const CopyAxis& axis : axes) {
      to_offset += (rest % axis.count) * axis.to_stride;
      from_offset += (rest % axis.count) * axis.from_stride;
      rest /= axis.count;
    }
    const std::int64_t left = part.end - position;
    const std::int64_t length = std::min(row - (position % row), left);
    const std::int64_t rows_in_plane = axes[1].count - ((position / row) % axes[1].count);
    const std::int64_t rows = length < row ? 1 : std::min(left / row, rows_in_plane);
    device.copy_rows({.to = advance(to.data, to_offset * width),
                      .to_pitch = axes[1].to_stride * width,
                      .from = advance(from.data, from_offset * width),
                      .from_pitch = axes[1].from_stride * width,
                      .row_bytes = length * width,
                      .rows = rows,
                      .read_soon = to.read_soon},
                     stream);
    position += rows * length;
  }
}

}  // namespace lockstep::detail::inline checkpoint
