#pragma once

#include "checkpoint/registry.hpp"

namespace lockstep::detail::inline checkpoint {

/// Consecutive bytes that this rank contributes to a checkpoint.
struct WriteItem {
  enum class Action {
    write,  ///< Whole blocks that start on a page, because an NFS client may write back whole
            ///< pages.
    send,   ///< A fragment of one block, which goes to rank 0 for the commit.
    hash,   ///< Whole blocks that another rank writes, and that are only compared with those.
  };

  const std::byte* data = nullptr;
  std::int64_t bytes = 0;
  Space space = Space::host;
  Stream stream = nullptr;
  LateReader* late = nullptr;

  std::int64_t offset = 0;    ///< In the file.
  std::int64_t checksum = 0;  ///< The number of its first block, among the file's.
  Action action = Action::write;

  std::int64_t array = 0;  ///< Its index in the listing.
  DType type = u8;
  bool compared = false;  ///< Whether the ranks compare their copies of the array.

  /// Until it is staged, part of a decomposed array has no `data`. It is gathered from here
  /// instead.
  const ScatteredElements* scattered = nullptr;
  std::int64_t first_element = 0;  ///< Within the array, for `scattered`.

  /// Gathers the item from `scattered` to `to`, and points it there.
  void gather(std::byte* to, Stream on) {
    const ElementRange range = {first_element, first_element + (bytes / size_of(type))};
    std::exchange(scattered, nullptr)->gather(to, range, on);
    data = to;
  }

  /// Splits off its first `length` bytes, which are whole blocks or all of it.
  WriteItem take_front(std::int64_t length) {
    WriteItem front = *this;
    front.bytes = length;
    if (scattered == nullptr) {
      data += length;
    } else {
      first_element += length / size_of(type);
    }
    bytes -= length;
    offset += length;
    checksum += length / checksum_block_bytes;
    return front;
  }
};

constexpr std::int64_t whole_blocks_of(std::int64_t bytes) {
  return bytes - (bytes % checksum_block_bytes);
}

/// Lists what this rank writes: its part of the replicated arrays, its shards, and its own state.
/// Of a decomposed array it lists only the range that needs no exchange.
/// Items that may be copied late come last, so as not to delay the copies that the caller awaits.
std::vector<WriteItem> plan_writes(const std::vector<TrackedArray>& arrays,
                                   const std::vector<Placement>& placements, int rank, int ranks);

/// The item that writes `range` of the decomposed array with this index, from `elements`.
WriteItem plan_range(const TrackedArray& array, std::size_t index, const Placement& placement,
                     ElementRange range, const ScatteredElements& elements);

}  // namespace lockstep::detail::inline checkpoint
