#include "checkpoint/pieces.hpp"

#include <algorithm>

#include "checkpoint/layout.hpp"
#include "checkpoint/shares.hpp"

namespace lockstep::detail {
namespace {

/// Adds the bytes of an array from `begin` to `end`, which `data` holds.
void add_pieces(std::vector<FilePiece>& pieces, const TrackedArray& array,
                const Placement& placement, const void* data, std::int64_t begin,
                std::int64_t end) {
  const auto add = [&](std::int64_t from, std::int64_t to, bool fragment) {
    if (from == to) return;
    pieces.push_back({.data = advance(data, from - begin),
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

std::vector<FilePiece> cut_pieces(const std::vector<TrackedArray>& arrays,
                                  const std::vector<Placement>& placements, int rank, int ranks) {
  std::vector<FilePiece> pieces;
  std::vector<std::int64_t> bytes_to_deal(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const TrackedArray& array = arrays[i];
    if (array.distribution == Distribution::replicated) {
      // A small array would only be sent to rank 0, which has it already.
      const std::int64_t bytes = byte_count(array.stored);
      if (bytes >= least_aligned_bytes) bytes_to_deal[i] = bytes;
      if (bytes >= least_aligned_bytes || rank != 0) continue;
    }
    const std::int64_t width = size_of(array.stored.type);
    for (const Extent& extent : array.extents) {
      add_pieces(pieces, array, placements[i], extent.data, extent.first * width,
                 (extent.first + extent.count) * width);
    }
  }
  for (const Share& share : deal_shares(bytes_to_deal, ranks)) {
    if (share.rank != rank) continue;
    const TrackedArray& array = arrays[share.array];
    add_pieces(pieces, array, placements[share.array],
               advance(array.extents.at(0).data, share.begin), share.begin, share.end);
  }
  std::ranges::stable_partition(pieces, std::logical_not(), &FilePiece::late);
  return pieces;
}

}  // namespace lockstep::detail
