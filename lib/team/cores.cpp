#include "team/cores.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace lockstep::detail::inline team {
namespace {

/// The library links no OpenMP runtime, since it could clash with the program's.
template <class Function>
Function* from_openmp(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

}  // namespace

cpu_set_t bound_cores() {
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) CPU_ZERO(&cores);
  // Asking starts some OpenMP runtimes, which is not for a library to do without need.
  if (std::getenv("OMP_PROC_BIND") == nullptr && std::getenv("OMP_PLACES") == nullptr) return cores;
  auto* const places = from_openmp<int()>("omp_get_num_places");
  auto* const size_of_place = from_openmp<int(int)>("omp_get_place_num_procs");
  auto* const cores_of_place = from_openmp<void(int, int*)>("omp_get_place_proc_ids");
  if (places == nullptr || size_of_place == nullptr || cores_of_place == nullptr) return cores;
  for (int place = 0; place < places(); ++place) {
    std::vector<int> ids(size_of_place(place));
    cores_of_place(place, ids.data());
    for (const int id : ids) CPU_SET(id, &cores);
  }
  return cores;
}

int share_of_cores(const cpu_set_t& own, std::span<const cpu_set_t> node) {
  double share = 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    const auto has_core = [core](const cpu_set_t& cores) { return CPU_ISSET(core, &cores); };
    if (has_core(own)) share += 1.0 / static_cast<double>(std::ranges::count_if(node, has_core));
  }
  return std::max(static_cast<int>(share + 1e-6), 1);
}

int count_cores(std::span<const cpu_set_t> node) {
  cpu_set_t all{};
  for (const cpu_set_t& cores : node) CPU_OR(&all, &all, &cores);
  return CPU_COUNT(&all);
}

}  // namespace lockstep::detail::inline team
