#include "checkpoint/save/write_plan.hpp"

#include <algorithm>

#include "checkpoint/format/layout.hpp"
#include "checkpoint/format/partition.hpp"

namespace lockstep::detail {
namespace {

/// Adds the bytes of an array from `begin` to `end`, which `data` holds.
void add_items(std::vector<WriteItem>& items, const TrackedArray& array, const Placement& placement,
               const void* data, std::int64_t begin, std::int64_t end) {
  const auto add = [&](std::int64_t from, std::int64_t to, bool fragment) {
    if (from == to) return;
    items.push_back({.data = advance(data, from - begin),
                     .bytes = to - from,
                     .space = array.space,
                     .stream = array.stream,
                     .late = array.late,
                     .offset = placement.offset + from,
                     .checksum = placement.first_checksum + (from / checksum_block_bytes),
                     .fragment = fragment});
  };
  const std::int64_t total = byte_count(array.stored);
  const std::int64_t whole_begin =
      total < least_aligned_bytes ? end : std::min(round_up(begin, checksum_block_bytes), end);
  const std::int64_t whole_end =
      end == total ? end : std::max(end - (end % checksum_block_bytes), whole_begin);
  add(begin, whole_begin, true);
  add(whole_begin, whole_end, false);
  add(whole_end, end, true);
}

}  // namespace

std::vector<WriteItem> plan_writes(const std::vector<TrackedArray>& arrays,
                                   const std::vector<Placement>& placements, int rank, int ranks) {
  std::vector<WriteItem> items;
  std::vector<std::int64_t> bytes_to_partition(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const TrackedArray& array = arrays[i];
    if (array.distribution == Distribution::replicated) {
      // A small array would only be sent to rank 0, which has it already.
      const std::int64_t bytes = byte_count(array.stored);
      if (bytes >= least_aligned_bytes) bytes_to_partition[i] = bytes;
      if (bytes >= least_aligned_bytes || rank != 0) continue;
    }
    const std::int64_t width = size_of(array.stored.type);
    for (const Extent& extent : array.extents) {
      add_items(items, array, placements[i], extent.data, extent.first * width,
                (extent.first + extent.count) * width);
    }
  }
  for (const BlockRange& range : partition_blocks(bytes_to_partition, ranks)) {
    if (range.rank != rank) continue;
    const TrackedArray& array = arrays[range.array];
    add_items(items, array, placements[range.array], advance(array.extents.at(0).data, range.begin),
              range.begin, range.end);
  }
  std::ranges::stable_partition(items, std::logical_not(), &WriteItem::late);
  return items;
}

}  // namespace lockstep::detail
