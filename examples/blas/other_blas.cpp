// CBLAS has no call for threads, so those of MKL, BLIS and the like follow their variables alone.
#include <cstdlib>

#include "blas.hpp"

namespace blas {

void limit_threads(int /*most*/) {}

std::string describe() { return "blas=cblas"; }

std::string advice() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets a variable.
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return {};
  return "this BLAS may start a thread for every core on every rank. Set OMP_NUM_THREADS to a "
         "rank's share, or to 1 for the same bits on any number of ranks.";
}

}  // namespace blas
