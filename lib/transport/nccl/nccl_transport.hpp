// The way into NCCL. A build without it links no_nccl.cpp instead.
#pragma once

#include "transport/mpi/comm.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail::inline transport {

/// Empty in a build without NCCL.
std::string nccl_version();

/// Made on one rank and given to all.
std::string make_nccl_id();

/// Collective, with the same ID on every rank. It makes no MPI call.
Task open_nccl_transport(std::unique_ptr<Transport>& result, Device& device, const Comm& comm,
                         const std::string& id);

}  // namespace lockstep::detail::inline transport
