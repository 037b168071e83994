// Which GPU each rank of a node takes. The policy is pure: it calls neither CUDA nor MPI.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace lockstep::detail::inline team {

/// What one rank knows. GPU indices are its own: only UUIDs mean the same to every rank.
struct RankInventory {
  std::vector<std::string> uuids;  ///< The GPUs that it sees. Empty for a CPU rank.
  std::vector<int> opened;         ///< Those on which its process has a context.
  int chosen = -1;                 ///< `TeamOptions::gpu`.
  int launcher_rank = -1;          ///< Its rank on the node, if the launcher gives one.
};

/// A GPU index for each rank of a node, or -1 for one that sees none. In order of precedence: the
/// chosen GPU, the only opened one, the launcher's rank, and the place in `node` among those that
/// see a GPU. A rank that the last two rules would put on a taken GPU moves to the least used one.
/// Throws if opened contexts crowd one GPU while another idles.
std::vector<int> place(std::span<const RankInventory> node);

/// The node-local rank in the launcher's variables, or -1. `variable` is like `getenv`.
int launcher_rank(const std::function<const char*(const char*)>& variable);

}  // namespace lockstep::detail::inline team
