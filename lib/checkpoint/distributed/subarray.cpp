#include "checkpoint/distributed/subarray.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/shape.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

Shape halo_of(const Subdomain& subdomain) {
  return subdomain.halo.empty() ? Shape(subdomain.global.size()) : subdomain.halo;
}

void require_one_for_each_axis(const Subdomain& subdomain, const Shape& shape,
                               std::string_view what) {
  require(!shape.empty(), "{} is a scalar, which cannot be cut", what);
  const auto check = [&](const Shape& values, std::string_view name) {
    require(values.size() == shape.size(), "{} has {} axes, but `{}` has {} elements", what,
            shape.size(), name, values.size());
  };
  check(subdomain.global, "global");
  check(subdomain.first, "first");
  if (!subdomain.halo.empty()) check(subdomain.halo, "halo");
  if (!subdomain.count.empty()) check(subdomain.count, "count");
}

/// The size of the interior, which is all zeros for an empty block.
Shape interior_count(const Subdomain& subdomain, const Shape& shape, std::string_view what) {
  const Shape halo = halo_of(subdomain);
  const auto is_negative = [](std::int64_t value) { return value < 0; };
  require(
      std::ranges::none_of(halo, is_negative) && std::ranges::none_of(subdomain.count, is_negative),
      "{} has a negative `halo` or `count`", what);
  Shape count(shape.size());
  // An empty block needs no room for halos.
  if (element_count(subdomain.count.empty() ? shape : subdomain.count) == 0) return count;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    require(halo[axis] <= shape[axis] / 2,
            "{} has the shape [{}], which is too small for halos of [{}]", what,
            fmt::join(shape, ","), fmt::join(halo, ","));
    const std::int64_t room = shape[axis] - (2 * halo[axis]);
    count[axis] = subdomain.count.empty() ? room : subdomain.count[axis];
    require(count[axis] <= room,
            "{} has the shape [{}], which is too small for a count of [{}] between halos of [{}]",
            what, fmt::join(shape, ","), fmt::join(subdomain.count, ","), fmt::join(halo, ","));
  }
  return element_count(count) == 0 ? Shape(shape.size()) : count;
}

}  // namespace

void Subarray::pack(void* to, ElementRange part, Stream stream) const {
  const Shape& count = decomposition_.box(rank_).count;
  copy_box(device_, packed(to, count, part), memory_, count, part, decomposition_.width(), stream);
}

void Subarray::unpack(void* from, ElementRange part, Stream stream) const {
  const Shape& count = decomposition_.box(rank_).count;
  copy_box(device_, memory_, packed(from, count, part), count, part, decomposition_.width(),
           stream);
}

void Subarray::gather(void* to, ElementRange range, Stream stream) const {
  const Shape& count = decomposition_.box(rank_).count;
  const ElementRange part = decomposition_.part(rank_, range);
  BoxMemory snapshot = packed(to, count, part);
  snapshot.read_soon = false;
  copy_box(device_, snapshot, memory_, count, part, decomposition_.width(), stream);
}

IndexBox box_of(const Subdomain& subdomain, const Shape& shape, std::string_view what) {
  require_one_for_each_axis(subdomain, shape, what);
  element_count(shape);
  element_count(subdomain.global);
  IndexBox box = {subdomain.first, interior_count(subdomain, shape, what)};
  // A solver's formula for `first` may give any value for a rank that holds nothing.
  if (volume(box) == 0) return {box.count, box.count};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    require(
        box.first[axis] >= 0 && box.first[axis] <= subdomain.global[axis] - box.count[axis],
        "{} has a block of [{}] from index [{}], which is not within the global shape [{}]. These "
        "indices start at 0, with the slowest axis first.",
        what, fmt::join(box.count, ","), fmt::join(box.first, ","),
        fmt::join(subdomain.global, ","));
  }
  return box;
}

BoxMemory interior_of(void* data, const Subdomain& subdomain, const Shape& shape) {
  BoxMemory memory = {.data = data, .strides = strides_of(shape)};
  Shape corner = halo_of(subdomain);
  // The halos of an empty block are not checked, and may be absurd.
  std::ranges::transform(corner, shape, corner.begin(), std::ranges::min);
  memory.offset = offset_of(corner, memory.strides);
  return memory;
}

Decomposition agree_on_tiling(Agreement& agreement, const Shape& global, const IndexBox& own,
                              std::int64_t width, std::string_view what) {
  Shape mine = own.first;
  mine.insert(mine.end(), own.count.begin(), own.count.end());
  const Shape all = agreement.allgather_values<std::int64_t>(mine);
  const std::int64_t axes = std::ssize(global);
  std::vector<IndexBox> boxes;
  for (auto next = all.begin(); next != all.end(); next += 2 * axes) {
    boxes.push_back({{next, next + axes}, {next + axes, next + (2 * axes)}});
  }
  Decomposition decomposition(global, std::move(boxes), width);
  // Each rank compares only its own box with the others, so no rank looks at every pair.
  agreement.agree(
      [&] { decomposition.require_no_overlap(agreement.rank(), what, agreement.hosts()); });
  decomposition.require_no_hole(what, agreement.hosts());
  return decomposition;
}

}  // namespace lockstep::detail::inline checkpoint
