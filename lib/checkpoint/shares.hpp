#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::detail {

/// Whole checksum blocks of one array, which one rank writes or reads for all.
struct Share {
  std::size_t array = 0;
  std::int64_t begin = 0;  ///< In bytes, as `end` is.
  std::int64_t end = 0;
  int rank = 0;
};

/// Deals arrays of these sizes to the ranks: to each one run, within a block of its fair part.
std::vector<Share> deal_shares(std::span<const std::int64_t> bytes, int ranks);

}  // namespace lockstep::detail
