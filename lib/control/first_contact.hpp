// The first collectives of a team. They come before its watchdog and its roll call exist, so each
// keeps the deadline by itself, and cannot name the ranks that are missing.
#pragma once

#include <string>

#include "base/settings.hpp"
#include "transport/mpi/comm.hpp"

namespace lockstep::detail::inline control {

/// Checks and duplicates a caller's communicator.
Comm adopt_comm(MPI_Comm comm, const Settings& settings);

/// The name of each rank's host.
std::vector<std::string> gather_hosts(const Comm& comm, const Settings& settings);

}  // namespace lockstep::detail::inline control
