// The first collectives of a team. They come before its watchdog and its roll call exist, so each
// keeps the deadline by itself, and cannot name the ranks that are missing.
#pragma once

#include <string>

#include "transport/mpi/comm.hpp"

namespace lockstep::detail {

/// Checks and duplicates a caller's communicator.
Comm adopt_comm(MPI_Comm comm, double timeout);

/// The name of each rank's host.
std::vector<std::string> gather_hosts(const Comm& comm, double timeout);

}  // namespace lockstep::detail
