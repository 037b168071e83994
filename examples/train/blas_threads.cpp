#include "blas_threads.hpp"

#include <cblas.h>
#include <sched.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <limits>
#include <vector>

namespace train {
namespace {

struct Seat {
  std::size_t host = 0;
  cpu_set_t cores{};
};

bool compete(const Seat& a, const Seat& b) {
  cpu_set_t both;
  CPU_AND(&both, &a.cores, &b.cores);
  return a.host == b.host && CPU_COUNT(&both) > 0;
}

/// A container may see all of its machine's cores, and be allowed the time of only a few.
std::int64_t cores_in_quota() {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  return period > 0 ? quota / period : std::numeric_limits<std::int64_t>::max();
}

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

void share_cores(lockstep::Team& team) {
  Seat mine{.host = std::hash<std::string>{}(team.host())};
  if (sched_getaffinity(0, sizeof mine.cores, &mine.cores) != 0) CPU_SET(0, &mine.cores);
  std::vector<Seat> seats(team.size());
  team.allgather(&mine, seats.data(), sizeof mine, lockstep::u8);

  const auto rivals = std::ranges::count_if(seats, [&](const Seat& s) { return compete(mine, s); });
  const auto share =
      std::min<std::int64_t>(CPU_COUNT(&mine.cores) / rivals, cores_in_quota() / team.local_size());
  openblas_set_num_threads(
      static_cast<int>(std::clamp<std::int64_t>(share, 1, openblas_get_num_threads())));
}

void use_one_blas_thread() { openblas_set_num_threads(1); }

std::string describe_blas() {
  return "threads=" + std::to_string(openblas_get_num_threads()) +
         " openblas=" + openblas_get_corename();
}

std::string blas_advice() {
  if (vector_kernels() == nullptr || !runs_sse_kernels()) return {};
  return std::string("OpenBLAS runs its ") + openblas_get_corename() +
         " kernels, which leave this CPU's vector units idle and take several times as long. "
         "Set OPENBLAS_CORETYPE=" +
         vector_kernels() + " for every rank, or use a newer OpenBLAS.";
}

void warn_of_slow_blas(lockstep::Team& team) {
  const std::string advice = blas_advice();
  std::int32_t speaker = advice.empty() ? team.size() : team.rank();
  team.allreduce(&speaker, 1, lockstep::Op::min);
  if (speaker != team.rank()) return;
  std::fprintf(stderr, "warning: on %s, %s\n", team.host().c_str(), advice.c_str());
}

}  // namespace train
