#include "checkpoint/format/partition.hpp"

#include <algorithm>
#include <numeric>

#include "base/shape.hpp"

namespace lockstep::detail::inline checkpoint {

std::vector<RankBlocks> partition_blocks(std::span<const std::int64_t> bytes, int ranks) {
  // With the arrays laid end to end, a block goes to the rank in whose part it starts.
  const std::int64_t part = divide_up(std::reduce(bytes.begin(), bytes.end()), ranks);
  std::vector<RankBlocks> ranges;
  std::int64_t start = 0;
  for (std::size_t array = 0; array < bytes.size(); start += bytes[array++]) {
    for (std::int64_t begin = 0; begin < bytes[array]; begin = ranges.back().end) {
      const std::int64_t rank = (start + begin) / part;
      const std::int64_t end = round_up(((rank + 1) * part) - start, checksum_block_bytes);
      ranges.push_back({array, begin, std::min(end, bytes[array]), static_cast<int>(rank)});
    }
  }
  return ranges;
}

}  // namespace lockstep::detail::inline checkpoint
