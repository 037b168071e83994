#pragma once

#include "transport/shm/shared_memory.hpp"

namespace lockstep::detail::inline transport {

struct ShmPlan {
  int nodes = 1;
  /// Between nodes, the first `lanes` ranks of each carry a slice each. No node has fewer ranks.
  int lanes = 1;
  std::int64_t piece_bytes = 0;
};

struct ShmConnection {
  std::unique_ptr<Transport> transport;
  SharedMemory* memory = nullptr;  ///< Part of `transport`.
};

/// Collective. Host collectives through shared memory within a node, and MPI between nodes.
/// Leaves `result` empty on every rank if any node lacks the memory. It begins by making
/// communicators, which blocks with no deadline.
Task open_shm_transport(ShmConnection& result, Device& device, const Comm& team, const Comm& node,
                        ShmPlan plan);

}  // namespace lockstep::detail::inline transport
