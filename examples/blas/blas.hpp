// The site's CBLAS, and the little that the examples need beyond that standard.
#pragma once

#if __has_include(<cblas.h>)
#include <cblas.h>
#else
#include <mkl_cblas.h>
#endif

#include <string>

namespace blas {

/// Lowers the number of threads to `most`, if the BLAS has a call for that. It never raises it, so
/// variables such as OMP_NUM_THREADS still hold.
void limit_threads(int most);

/// Such as "threads=4 openblas=Haswell".
std::string describe();

/// What the user should change for the BLAS to run well on this CPU. It is usually empty.
std::string advice();

}  // namespace blas
