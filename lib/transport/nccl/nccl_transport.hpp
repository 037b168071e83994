// The way into NCCL. A build without it links no_nccl.cpp instead.
#pragma once

#include "transport/mpi/comm.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail {

/// Empty in a build without NCCL.
std::string nccl_version();

/// Made on one rank and given to all.
std::string make_nccl_id();

/// Blocks until every rank has called it with the same ID. `comm` serves only to agree on memory.
std::unique_ptr<Transport> make_nccl_transport(Device& device, Comm comm, const std::string& id);

}  // namespace lockstep::detail
