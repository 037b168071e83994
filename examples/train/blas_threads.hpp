#pragma once

#include <lockstep/team.hpp>

#include <string>

namespace train {

/// Collective. Lowers OpenBLAS's thread count until a node's ranks together have no more threads
/// than cores. It never raises it, so OPENBLAS_NUM_THREADS and OMP_NUM_THREADS still hold.
void share_cores(lockstep::Team& team);

/// OpenBLAS rounds differently on different numbers of threads.
void use_one_blas_thread();

/// Such as "threads=4 openblas=Haswell".
std::string describe_blas();

/// OpenBLAS falls back to SSE kernels on a CPU that it does not know. If it has done so on one with
/// AVX, this says so and gives the remedy. Otherwise it is empty.
std::string blas_advice();

/// Collective. Prints the advice of the lowest rank that has any, since nodes may differ.
void warn_of_slow_blas(lockstep::Team& team);

}  // namespace train
