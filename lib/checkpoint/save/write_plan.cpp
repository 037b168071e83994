#include "checkpoint/save/write_plan.hpp"

#include <algorithm>

#include "checkpoint/format/layout.hpp"
#include "checkpoint/format/partition.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

using Action = WriteItem::Action;

class Planner {
 public:
  Planner(const std::vector<TrackedArray>& arrays, const std::vector<Placement>& placements,
          int ranks)
      : arrays_(arrays), placements_(placements), ranks_(ranks) {}

  /// The library keeps its own replicas identical, but can only check the caller's arrays.
  [[nodiscard]] bool is_compared(std::size_t index) const {
    return ranks_ > 1 && arrays_[index].from_caller &&
           arrays_[index].distribution == Distribution::replicated;
  }

  /// Adds the bytes of an array from `begin` to `end`, which `data` holds.
  void add(std::size_t index, const void* data, std::int64_t begin, std::int64_t end,
           Action action) {
    if (begin == end) return;
    const TrackedArray& array = arrays_[index];
    items_.push_back(
        {.data = static_cast<const std::byte*>(data),
         .bytes = end - begin,
         .space = array.space,
         .stream = array.stream,
         .late = array.late,
         .offset = placements_[index].offset + begin,
         .checksum = placements_[index].first_checksum + (begin / checksum_block_bytes),
         .action = action,
         .array = static_cast<std::int64_t>(index),
         .type = array.stored.type,
         .compared = is_compared(index)});
  }

  /// The same for bytes that this rank saves, which are split into whole blocks and fragments.
  void add_saved(std::size_t index, const void* data, std::int64_t begin, std::int64_t end) {
    const std::int64_t total = byte_count(arrays_[index].stored);
    const std::int64_t whole_begin =
        total < least_aligned_bytes ? end : std::min(round_up(begin, checksum_block_bytes), end);
    const std::int64_t whole_end =
        end == total ? end : std::max(end - (end % checksum_block_bytes), whole_begin);
    add(index, data, begin, whole_begin, Action::send);
    add(index, advance(data, whole_begin - begin), whole_begin, whole_end, Action::write);
    add(index, advance(data, whole_end - begin), whole_end, end, Action::send);
  }

  void add_direct_range(std::size_t index, int rank) {
    const Subarray& subarray = *arrays_[index].subarray;
    const ElementRange range = subarray.decomposition().direct(rank);
    if (range.size() == 0) return;
    items_.push_back(plan_range(arrays_[index], index, placements_[index], range, subarray));
  }

  std::vector<WriteItem> take() {
    std::ranges::stable_partition(items_, std::logical_not(), &WriteItem::late);
    return std::move(items_);
  }

 private:
  const std::vector<TrackedArray>& arrays_;
  const std::vector<Placement>& placements_;
  const int ranks_;
  std::vector<WriteItem> items_;
};

}  // namespace

std::vector<WriteItem> plan_writes(const std::vector<TrackedArray>& arrays,
                                   const std::vector<Placement>& placements, int rank, int ranks) {
  Planner planner(arrays, placements, ranks);
  std::vector<std::int64_t> bytes_to_partition(arrays.size());
  std::vector<RankBlocks> on_rank_0;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const TrackedArray& array = arrays[i];
    const std::int64_t bytes = byte_count(array.stored);
    if (array.subarray) {
      planner.add_direct_range(i, rank);
    } else if (array.distribution != Distribution::replicated) {
      const std::int64_t width = size_of(array.stored.type);
      for (const Extent& extent : array.extents) {
        planner.add_saved(i, extent.data, extent.first * width,
                          (extent.first + extent.count) * width);
      }
    } else if (bytes >= least_aligned_bytes &&
               (bytes > checksum_block_bytes || !planner.is_compared(i))) {
      bytes_to_partition[i] = bytes;
    } else if (bytes > 0) {
      // Another rank would only send a fragment to rank 0, or might have other values.
      on_rank_0.push_back({.array = i, .end = bytes});
    }
  }
  for (const auto& ranges : {on_rank_0, partition_blocks(bytes_to_partition, ranks)}) {
    for (const RankBlocks& range : ranges) {
      const void* data = advance(arrays[range.array].extents.at(0).data, range.begin);
      if (range.rank == rank) {
        planner.add_saved(range.array, data, range.begin, range.end);
      } else if (planner.is_compared(range.array)) {
        planner.add(range.array, data, range.begin, range.end, Action::hash);
      }
    }
  }
  return planner.take();
}

WriteItem plan_range(const TrackedArray& array, std::size_t index, const Placement& placement,
                     ElementRange range, const ScatteredElements& elements) {
  const std::int64_t width = size_of(array.stored.type);
  return {.bytes = range.size() * width,
          .space = array.space,
          .stream = array.stream,
          .offset = placement.offset + (range.begin * width),
          .checksum = placement.first_checksum + (range.begin * width / checksum_block_bytes),
          .action = byte_count(array.stored) < least_aligned_bytes ? Action::send : Action::write,
          .array = static_cast<std::int64_t>(index),
          .type = array.stored.type,
          .scattered = &elements,
          .first_element = range.begin};
}

}  // namespace lockstep::detail::inline checkpoint
