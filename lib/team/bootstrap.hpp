// The collective steps that make a team: where its ranks are, their devices, their transports.
#pragma once

#include "base/settings.hpp"
#include "control/agreement.hpp"
#include "transport/shm/shared_memory.hpp"

namespace lockstep::detail::inline team {

struct Topology {
  Comm node;  ///< The team's ranks on this rank's node.
  int nodes = 1;
  int fewest_on_a_node = 1;
  int most_on_a_node = 1;
  bool crowded = false;  ///< Whether this node's ranks outnumber the cores that they may use.
  /// For sums that stay within a node first. All are 0 where that would not help.
  std::vector<int> node_of_rank = {};
  cpu_set_t cores = {};  ///< That this rank is bound to.
  int share_of_cores = 1;
};

/// How the GPUs of a node's ranks are related, from the best case for NCCL to the worst.
enum class GpuLayout {
  separate,
  hidden,  ///< A rank cannot see another's GPU, as under --gpus-per-task=1.
  slices,  ///< Two ranks have MIG slices of one GPU, which NCCL takes for the same device.
  shared,
};

struct Binding {
  std::unique_ptr<Device> device;
  GpuLayout layout = GpuLayout::separate;  ///< The worst on any node.
};

struct Transports {
  std::unique_ptr<Transport> host;
  std::unique_ptr<Transport> gpu;         ///< Null on a CPU team.
  SharedMemory* shared_memory = nullptr;  ///< Part of `host`, if that spans the team by itself.
};

/// Puts the options that were set in code over the variables.
Settings settings_for(const TeamOptions& options);

/// Refuses settings that must be the same on all ranks and are not, and reports unknown names.
void compare_settings(Agreement& agreement, const Settings& settings);

Topology survey(Agreement& agreement);

Binding bind_device(Agreement& agreement, const Topology& topology, const Settings& settings,
                    const TeamOptions& options);

Transports connect(Agreement& agreement, const Topology& topology, const Settings& settings,
                   Device& device, GpuLayout layout);

}  // namespace lockstep::detail::inline team
