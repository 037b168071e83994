// The baseline for a distributed field: what a solver would write by hand with parallel HDF5.
#pragma once

#include <lockstep/checkpoints.hpp>

#include <string>

namespace lockstep::bench {

/// Whether the HDF5 of this build has MPI-IO. If not, the other two functions throw.
bool has_parallel_hdf5();

// Both are collective over all ranks, and move a block of f64 in host memory, without its halos, in
// one collective transfer. `place` has all of its members set.

/// Returns once the file is synced.
void write_with_hdf5(const std::string& path, const double* block, const Subdomain& place);
void read_with_hdf5(const std::string& path, double* block, const Subdomain& place);

}  // namespace lockstep::bench
