#pragma once

#include <lockstep/team.hpp>

namespace train {

/// Collective. Lowers OpenBLAS's thread count until a node's ranks together have no more threads
/// than cores. It never raises it, so OPENBLAS_NUM_THREADS and OMP_NUM_THREADS still hold.
void share_cores(lockstep::Team& team);

/// OpenBLAS rounds differently on different numbers of threads.
void use_one_blas_thread();

/// Such as "threads=4 openblas=Haswell".
std::string describe_blas();

}  // namespace train
