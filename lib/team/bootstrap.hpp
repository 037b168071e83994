// The collective steps that make a team: where its ranks are, their devices, their transports.
#pragma once

#include "base/settings.hpp"
#include "control/agreement.hpp"
#include "transport/shm/shared_memory.hpp"

namespace lockstep::detail {

struct Topology {
  Comm node;  ///< The team's ranks on this rank's node.
  int nodes = 1;
  int fewest_on_a_node = 1;
  int most_on_a_node = 1;
  bool crowded = false;  ///< Whether this node's ranks outnumber the cores that they may use.
};

struct Binding {
  std::unique_ptr<Device> device;
  bool gpus_shared = false;  ///< Whether any two ranks of the team have the same GPU.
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

/// Duplicates a caller's communicator, under a deadline.
Comm adopt_comm(MPI_Comm comm, double timeout);

Topology survey(Agreement& agreement);

Binding bind_device(Agreement& agreement, const Topology& topology, const Settings& settings,
                    const TeamOptions& options);

Transports connect(Agreement& agreement, const Topology& topology, const Settings& settings,
                   Device& device, bool gpus_shared);

}  // namespace lockstep::detail
