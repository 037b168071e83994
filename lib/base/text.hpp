// Phrases that error messages share.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace lockstep::detail::inline base {

/// Such as "rank 3 (node2)" or "ranks 0-2, 5 (node1, node2)". `ranks` ascend, and `hosts` has an
/// entry for each rank of the team. Long lists are cut short.
std::string describe_ranks(std::span<const int> ranks, std::span<const std::string> hosts);

/// Such as "f32[4] on ranks 0-2 (node1); f32[8] on rank 3 (node2)", from one value a rank.
std::string describe_by_rank(std::span<const std::string> values,
                             std::span<const std::string> hosts);

/// Such as "1.5 GiB".
std::string describe_bytes(std::int64_t bytes);

}  // namespace lockstep::detail::inline base
