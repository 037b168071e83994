#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::detail::inline checkpoint {

/// Consecutive checksum blocks of a replicated array, which one rank writes or reads for all.
struct RankBlocks {
  std::size_t array = 0;
  std::int64_t begin = 0;  ///< In bytes, as `end` is.
  std::int64_t end = 0;
  int rank = 0;
};

/// Splits arrays of these sizes among the ranks. Their totals are equal to within one block.
std::vector<RankBlocks> partition_blocks(std::span<const std::int64_t> bytes, int ranks);

}  // namespace lockstep::detail::inline checkpoint
