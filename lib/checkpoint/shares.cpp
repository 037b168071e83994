#include "checkpoint/shares.hpp"

#include <algorithm>
#include <numeric>

#include "base/shape.hpp"

namespace lockstep::detail {

std::vector<Share> deal_shares(std::span<const std::int64_t> bytes, int ranks) {
  // With the arrays laid end to end, a block goes to the rank in whose part it starts.
  const std::int64_t part = divide_up(std::reduce(bytes.begin(), bytes.end()), ranks);
  std::vector<Share> shares;
  std::int64_t start = 0;
  for (std::size_t array = 0; array < bytes.size(); start += bytes[array++]) {
    for (std::int64_t begin = 0; begin < bytes[array]; begin = shares.back().end) {
      const std::int64_t rank = (start + begin) / part;
      const std::int64_t end = round_up(((rank + 1) * part) - start, checksum_block_bytes);
      shares.push_back({array, begin, std::min(end, bytes[array]), static_cast<int>(rank)});
    }
  }
  return shares;
}

}  // namespace lockstep::detail
