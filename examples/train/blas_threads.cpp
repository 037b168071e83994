#include "blas_threads.hpp"

#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <limits>
#include <vector>

#include "../blas/blas.hpp"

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
  blas::limit_threads(static_cast<int>(std::max<std::int64_t>(share, 1)));
}

void warn_of_slow_blas(lockstep::Team& team) {
  const std::string advice = blas::advice();
  std::int32_t speaker = advice.empty() ? team.size() : team.rank();
  team.allreduce(&speaker, 1, lockstep::Op::min);
  if (speaker != team.rank()) return;
  std::fprintf(stderr, "warning: on %s, %s\n", team.host().c_str(), advice.c_str());
}

}  // namespace train
