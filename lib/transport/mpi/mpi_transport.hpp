#pragma once

#include "transport/mpi/comm.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail::inline transport {

/// Collectives on host memory, made of nonblocking messages of at most `piece_bytes`: MPI's own
/// nonblocking collectives are slow, and its blocking ones have no deadline. A sum follows one tree
/// of ranks, whatever the sizes. An exchange involves only the ranks that it names.
std::unique_ptr<Transport> make_mpi_transport(Device& device, Comm comm, std::int64_t piece_bytes);

}  // namespace lockstep::detail::inline transport
