#pragma once

#include <lockstep/team.hpp>

#include <string_view>

namespace lockstep::test {

/// One team of all ranks that the cases of a program share, since NCCL is slow to set up. It is
/// checked to be on the device and the transport that the launch asked for.
Team& world();

/// Collective. A new team of the ranks that pass the same `colour`.
Team split_world(int colour, const TeamOptions& options = {});

inline bool is_last_rank() { return world().rank() == world().size() - 1; }
/// The sum of `rank + 1` over the ranks.
inline double rank_total() { return world().size() * (world().size() + 1) / 2.0; }

/// The bytes of any kind that a team holds on this rank: in all, or for one purpose.
std::int64_t held(const Team& team, std::string_view purpose = {});

}  // namespace lockstep::test
