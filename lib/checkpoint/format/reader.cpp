#include "checkpoint/format/reader.hpp"

#include <cstring>

#include "checkpoint/format/damage.hpp"

namespace lockstep::detail::inline checkpoint {

void Reader::read(const ArrayInfo& array, void* data, std::int64_t first,
                  std::int64_t count) const {
  // Few enough blocks at a time that they are still in cache when they are hashed.
  constexpr std::int64_t run_bytes = 8 * checksum_block_bytes;
  const std::int64_t array_bytes = byte_count(array);
  const std::int64_t begin = first * size_of(array.type);
  const std::int64_t end = begin + (count * size_of(array.type));
  const std::int64_t whole_end = end == array_bytes ? end : end - (end % checksum_block_bytes);

  for (std::int64_t at = begin; at < end;) {
    std::byte* const to = advance(data, at - begin);
    const std::int64_t block_begin = at - (at % checksum_block_bytes);
    if (at == block_begin && at < whole_end) {
      const std::int64_t run_end = std::min(at + run_bytes, whole_end);
      read_blocks(array, to, at, run_end);
      at = run_end;
    } else {
      const std::int64_t block_end = std::min(block_begin + checksum_block_bytes, array_bytes);
      std::vector<std::byte> block(block_end - block_begin);
      read_blocks(array, block.data(), block_begin, block_end);
      std::memcpy(to, &block[at - block_begin], std::min(end, block_end) - at);
      at = block_end;
    }
  }
}

void Reader::read_blocks(const ArrayInfo& array, std::byte* data, std::int64_t begin,
                         std::int64_t end) const {
  const Placement& placement = metadata_.placements[&array - metadata_.arrays.data()];
  file_.read(data, end - begin, placement.offset + begin);
  for (std::int64_t at = begin; at < end; at += checksum_block_bytes) {
    const std::int64_t bytes = std::min(checksum_block_bytes, end - at);
    if (checksum_of(data + (at - begin), bytes) !=
        metadata_.checksums[placement.first_checksum + (at / checksum_block_bytes)]) {
      fail_damaged(path(), fmt::format("bytes {} to {} of {} do not match their checksum", at,
                                       at + bytes - 1, array.path));
    }
  }
}

}  // namespace lockstep::detail::inline checkpoint
