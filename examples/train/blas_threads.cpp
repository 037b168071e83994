#include "blas_threads.hpp"

#include <cblas.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <limits>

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

}  // namespace train
