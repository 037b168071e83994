#include "checkpoint/save/copy_check.hpp"

#include <algorithm>

#include "base/hash.hpp"
#include "base/text.hpp"

namespace lockstep::detail::inline checkpoint {

std::vector<std::uint64_t> checksums_of(const WriteItem& item) {
  std::vector<std::uint64_t> checksums;
  for (std::int64_t at = 0; at < item.bytes; at += checksum_block_bytes) {
    checksums.push_back(
        checksum_of(item.data + at, std::min(checksum_block_bytes, item.bytes - at)));
  }
  return checksums;
}

// The block's number is the seed, so that the same blocks in another order give another sum.
void add_to_digest(Digests& digests, const WriteItem& item,
                   const std::vector<std::uint64_t>& checksums) {
  std::uint64_t& digest = digests[item.array];
  for (std::int64_t block = item.checksum; const std::uint64_t checksum : checksums) {
    digest += hash_bytes(&checksum, sizeof checksum, block++);
  }
}

void CopyCheck::run(const std::vector<Digests>& digests, const std::vector<ArrayInfo>& arrays,
                    std::span<const std::string> hosts) {
  for (const auto& [index, expected] : digests.at(0)) {
    std::vector<int> others;
    for (int rank = 1; rank < std::ssize(digests); ++rank) {
      if (digests[rank].at(index) != expected) others.push_back(rank);
    }
    if (others.empty()) continue;
    const ArrayInfo& array = arrays.at(index);
    const std::string finding =
        fmt::format("{} is tracked as the same on every rank, but on {} it differs from rank 0's.",
                    array.path, describe_ranks(others, hosts));
    constexpr std::string_view remedy =
        "Use track_rank_array for data that differs by rank, or track_distributed for a subdomain.";
    if (byte_count(array) > checksum_block_bytes)
      fail(ErrorCode::mismatch, "{} {}", finding, remedy);
    if (warned_.insert(array.path).second) {
      warn(fmt::format("{} Rank 0's is saved, and a restore gives it to every rank. {}", finding,
                       remedy));
    }
  }
}

}  // namespace lockstep::detail::inline checkpoint
