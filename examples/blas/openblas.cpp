#include <strings.h>

#include <algorithm>
#include <array>

#include "blas.hpp"

namespace blas {
namespace {

/// OpenBLAS's name for the best kernels that this CPU can run, or null if it has no AVX.
const char* vector_kernels() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) return "SkylakeX";
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "Haswell";
  if (__builtin_cpu_supports("avx")) return "Sandybridge";
#endif
  return nullptr;
}

bool runs_sse_kernels() {
  constexpr std::array names{"Prescott", "Core2",        "Penryn", "Dunnington",
                             "Nehalem",  "Atom",         "Nano",   "Barcelona",
                             "Opteron",  "Opteron_SSE3", "Bobcat", "Generic"};
  return std::ranges::any_of(
      names, [](const char* name) { return strcasecmp(name, openblas_get_corename()) == 0; });
}

}  // namespace

void limit_threads(int most) {
  openblas_set_num_threads(std::min(most, openblas_get_num_threads()));
}

std::string describe() {
  return "threads=" + std::to_string(openblas_get_num_threads()) +
         " openblas=" + openblas_get_corename();
}

// OpenBLAS falls back to SSE kernels on a CPU that it does not know.
std::string advice() {
  if (vector_kernels() == nullptr || !runs_sse_kernels()) return {};
  return std::string("OpenBLAS runs its ") + openblas_get_corename() +
         " kernels, which leave this CPU's vector units idle and take several times as long. "
         "Set OPENBLAS_CORETYPE=" +
         vector_kernels() + " for every rank, or use a newer OpenBLAS.";
}

}  // namespace blas
