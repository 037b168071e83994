#pragma once

#include <mpi.h>

namespace lockstep::detail::inline transport {

/// `MPI_Abort`, once the launcher has read this rank's last words, or has had 2 seconds to do so.
/// MPICH's launcher drops what is still in the pipes when a rank aborts.
void abort_job(MPI_Comm comm, int status);

}  // namespace lockstep::detail::inline transport
