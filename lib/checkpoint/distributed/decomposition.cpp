#include "checkpoint/distributed/decomposition.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "base/text.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

constexpr std::string_view tiling_rule =
    "Without their halos, the blocks must cover the array exactly once. These indices start at 0, "
    "with the slowest axis first.";

/// Such as "[0:4,8:16]", as Python writes slices.
std::string describe_box(const IndexBox& box) {
  std::vector<std::string> axes(box.first.size());
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    axes[axis] = fmt::format("{}:{}", box.first[axis], box.first[axis] + box.count[axis]);
  }
  return fmt::format("[{}]", fmt::join(axes, ","));
}

/// The number of steps along the axes from the element at `index` to a box that is not empty.
std::int64_t steps_to_box(const Shape& index, const IndexBox& box) {
  std::int64_t steps = 0;
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    const std::int64_t last = box.first[axis] + box.count[axis] - 1;
    steps += std::abs(index[axis] - std::clamp(index[axis], box.first[axis], last));
  }
  return steps;
}

std::vector<int> ranks_nearest_to(const Shape& index, const std::vector<IndexBox>& boxes) {
  std::vector<int> nearest;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (int rank = 0; rank < std::ssize(boxes); ++rank) {
    if (volume(boxes[rank]) == 0) continue;
    const std::int64_t steps = steps_to_box(index, boxes[rank]);
    if (steps < least) nearest.clear();
    least = std::min(least, steps);
    if (steps == least) nearest.push_back(rank);
  }
  return nearest;
}

}  // namespace

Decomposition::Decomposition(Shape global, std::vector<IndexBox> boxes, std::int64_t width)
    : global_(std::move(global)),
      boxes_(std::move(boxes)),
      width_(width),
      direct_(boxes_.size()),
      exchanged_(boxes_.size()) {
  const auto is_one_run = [&](const IndexBox& box) { return span_of(box).size() == volume(box); };
  std::ranges::all_of(boxes_, is_one_run) ? follow_boxes() : divide_evenly();
}

ElementRange Decomposition::span_of(const IndexBox& box) const {
  if (volume(box) == 0) return {};
  const Shape strides = strides_of(global_);
  Shape last = box.first;
  for (std::size_t axis = 0; axis < last.size(); ++axis) last[axis] += box.count[axis] - 1;
  return {offset_of(box.first, strides), offset_of(last, strides) + 1};
}

// A checksum block goes to the rank that holds its first element.
void Decomposition::follow_boxes() {
  const std::int64_t block = checksum_block_bytes / width_;
  const std::int64_t total = element_count(global_);
  for (std::size_t rank = 0; rank < boxes_.size(); ++rank) {
    const ElementRange own = span_of(boxes_[rank]);
    const std::int64_t begin = round_up(own.begin, block);
    if (begin >= own.end) continue;
    const std::int64_t border = own.end == total ? total : own.end - (own.end % block);
    direct_[rank] = {begin, border};
    if (border < own.end) exchanged_[rank] = {border, std::min(border + block, total)};
  }
}

void Decomposition::divide_evenly() {
  const std::int64_t block = checksum_block_bytes / width_;
  const std::int64_t total = element_count(global_);
  const std::int64_t blocks = divide_up(total, block);
  const std::int64_t ranks = std::ssize(boxes_);
  const auto start = [&](std::int64_t rank) {
    return std::min(blocks * rank / ranks * block, total);
  };
  for (std::int64_t rank = 0; rank < ranks; ++rank)
    exchanged_[rank] = {start(rank), start(rank + 1)};
}

std::int64_t Decomposition::most_exchanged() const {
  return std::ranges::max(exchanged_, {}, &ElementRange::size).size();
}

void Decomposition::require_no_overlap(int rank, std::string_view what,
                                       std::span<const std::string> hosts) const {
  for (int other = rank + 1; other < std::ssize(boxes_); ++other) {
    const IndexBox common = intersection(boxes_[rank], boxes_[other]);
    if (volume(common) == 0) continue;
    fail(ErrorCode::invalid_argument,
         "{} has an overlap: {} holds {} and {} holds {}, so both have {}. {}", what,
         describe_ranks(std::array{rank}, hosts), describe_box(boxes_[rank]),
         describe_ranks(std::array{other}, hosts), describe_box(boxes_[other]),
         describe_box(common), tiling_rule);
  }
}

std::int64_t Decomposition::uncovered(const IndexBox& region) const {
  std::int64_t count = volume(region);
  for (const IndexBox& box : boxes_) count -= volume(intersection(box, region));
  return count;
}

void Decomposition::require_no_hole(std::string_view what,
                                    std::span<const std::string> hosts) const {
  IndexBox region = {Shape(global_.size()), global_};
  const std::int64_t missing = uncovered(region);
  if (missing == 0) return;
  // Bisecting one axis after another narrows the region down to the first element of a hole.
  for (std::size_t axis = 0; axis < global_.size(); ++axis) {
    while (region.count[axis] > 1) {
      const std::int64_t length = std::exchange(region.count[axis], region.count[axis] / 2);
      if (uncovered(region) > 0) continue;
      region.first[axis] += region.count[axis];
      region.count[axis] = length - region.count[axis];
    }
  }
  const std::vector<int> nearest = ranks_nearest_to(region.first, boxes_);
  fail(ErrorCode::invalid_argument,
       "{} has a hole: no rank holds {} of its {} elements. The first is [{}], {}. {}", what,
       missing, element_count(global_), fmt::join(region.first, ","),
       nearest.empty() ? "and every rank's block is empty"
                       : "nearest to " + describe_ranks(nearest, hosts),
       tiling_rule);
}

}  // namespace lockstep::detail::inline checkpoint
