#pragma once

#include "transport/transport.hpp"

namespace lockstep::detail::inline transport {

struct StagedPlan {
  TransportKind kind = TransportKind::mpi;  ///< What the transport calls itself.
  int rank = 0;
  int size = 1;
  std::int64_t piece_bytes = 0;
};

/// Moves GPU memory with `host`, which must outlive it, through two pinned chunks. Its tasks wait
/// for their stream, and are done only when the results are on the GPU.
std::unique_ptr<Transport> make_staged_transport(Device& device, Transport& host, StagedPlan plan);

}  // namespace lockstep::detail::inline transport
