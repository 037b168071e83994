#include "team/placement.hpp"

#include <charconv>
#include <cstring>
#include <map>

#include "base/error.hpp"

namespace lockstep::detail::inline team {
namespace {

/// The number of ranks on each GPU, by UUID.
using Load = std::map<std::string, int>;

int least_used(const RankInventory& rank, int preferred, Load& load) {
  int best = preferred;
  for (int gpu = 0; gpu < std::ssize(rank.uuids); ++gpu) {
    if (load[rank.uuids[gpu]] < load[rank.uuids[best]]) best = gpu;
  }
  return best;
}

bool follows_context(const RankInventory& rank) {
  return rank.chosen < 0 && rank.opened.size() == 1;
}

void refuse_crowding(const RankInventory& rank, Load& load) {
  const int opened = rank.opened.front();
  const int other = least_used(rank, opened, load);
  const int crowd = load[rank.uuids[opened]];
  if (crowd == 1 || load[rank.uuids[other]] > 0) return;
  fail(ErrorCode::device,
       "{} ranks of one node are on GPU {}, which the program opened before it made the team, "
       "while GPU {} is idle. Make the team before any CUDA call, or call cudaSetDevice with the "
       "node-local rank first. To share a GPU on purpose, set TeamOptions::gpu.",
       crowd, opened, other);
}

}  // namespace

std::vector<int> place(std::span<const RankInventory> node) {
  std::vector<int> gpus(node.size(), -1);
  Load load;
  std::vector<std::size_t> undecided;
  int seat = 0;
  for (std::size_t index = 0; index < node.size(); ++index) {
    const RankInventory& rank = node[index];
    const int visible = static_cast<int>(rank.uuids.size());
    if (visible == 0) continue;
    if (rank.chosen >= visible) {
      fail(ErrorCode::device,
           "TeamOptions::gpu is {}, but the rank sees only {} GPU{}. Check CUDA_VISIBLE_DEVICES "
           "and the launcher's GPU binding.",
           rank.chosen, visible, visible == 1 ? "" : "s");
    }
    if (rank.chosen >= 0 || follows_context(rank) || visible == 1) {
      gpus[index] = follows_context(rank) ? rank.opened.front() : std::max(rank.chosen, 0);
      ++load[rank.uuids[gpus[index]]];
    } else {
      gpus[index] = (rank.launcher_rank >= 0 ? rank.launcher_rank : seat) % visible;
      undecided.push_back(index);
    }
    ++seat;
  }

  // Ranks whose first choice is free take it before any rank moves.
  std::vector<std::size_t> displaced;
  for (const std::size_t index : undecided) {
    int& users = load[node[index].uuids[gpus[index]]];
    if (users > 0) displaced.push_back(index);
    users = std::max(users, 1);
  }
  for (const std::size_t index : displaced) {
    gpus[index] = least_used(node[index], gpus[index], load);
    ++load[node[index].uuids[gpus[index]]];
  }

  for (const RankInventory& rank : node) {
    if (follows_context(rank)) refuse_crowding(rank, load);
  }
  return gpus;
}

int launcher_rank(const std::function<const char*(const char*)>& variable) {
  // SLURM's comes last: under mpirun it describes the daemon, and is 0 on every rank.
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                           "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    const char* const value = variable(name);
    if (value == nullptr) continue;
    int rank = -1;
    const char* const end = value + std::strlen(value);
    if (std::from_chars(value, end, rank).ptr == end && rank >= 0) return rank;
  }
  return -1;
}

}  // namespace lockstep::detail::inline team
