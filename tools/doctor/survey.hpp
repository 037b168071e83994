// What `lockstep doctor` learns about a job. Plain data, so that findings can be tested from a
// table.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lockstep::tools {

/// Ascending CPU numbers.
using CpuSet = std::vector<int>;

/// Reads the kernel's notation, such as "0-3,8". Stops at the first thing that it cannot read.
CpuSet parse_cpu_list(const std::string& text);
/// Writes ascending numbers in the same notation.
std::string format_ranges(const std::vector<int>& numbers);

struct RankSurvey {
  int rank = 0;
  std::string host;
  int local_rank = 0;
  int gpu = -1;  ///< -1 on the CPU, where the next two are empty.
  std::string gpu_name;
  std::string uuid;
  std::vector<std::string> visible_uuids;
  std::int64_t free_bytes = 0;  ///< On the rank's device.
  CpuSet cpus;
  CpuSet cpus_near_gpu;  ///< Empty where the system does not say.
  std::string transport;
  std::int64_t shm_free_bytes = 0;
  std::int64_t wrong_sums = 0;  ///< In the test collective.
};

/// What started the job, as its variables tell.
struct Launch {
  enum class By { nothing, mpirun, srun };
  By by = By::nothing;
  int processes = 1;  ///< How many it started, or how many SLURM allocated if nothing did.
  bool in_slurm = false;
  bool wired = false;  ///< Whether it offers MPI a way to find the other processes.
};

using Environment = std::function<const char*(const char*)>;
Launch read_launch(const Environment& variable);

struct JobSurvey {
  Launch launch;
  std::vector<RankSurvey> ranks;  ///< In order.
};

}  // namespace lockstep::tools
