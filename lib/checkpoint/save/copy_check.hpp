// `track_array` and its relatives promise that an array is the same on all ranks, and each rank
// writes a different part of it. To check that promise, every rank hashes its whole copy.
#pragma once

#include <map>
#include <set>

#include "checkpoint/save/write_plan.hpp"

namespace lockstep::detail::inline checkpoint {

/// A rank's hash of each such array, by the array's index. It is a sum over the array's blocks, so
/// that different threads can hash different blocks.
using Digests = std::map<std::int64_t, std::uint64_t>;

/// The checksum of each block of an item in host memory.
std::vector<std::uint64_t> checksums_of(const WriteItem& item);
void add_to_digest(Digests& digests, const WriteItem& item,
                   const std::vector<std::uint64_t>& checksums);

class CopyCheck {
 public:
  /// Throws if an array of more than one block differs between ranks. A smaller one was written by
  /// rank 0 alone, and gets one warning. `digests` has an element for each rank.
  void run(const std::vector<Digests>& digests, const std::vector<ArrayInfo>& arrays,
           std::span<const std::string> hosts);

 private:
  std::set<std::string> warned_;
};

}  // namespace lockstep::detail::inline checkpoint
