// What `lockstep doctor` learns about a job. Plain data, so that findings can be tested from a
// table.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::tools {

/// Ascending CPU numbers.
using CpuSet = std::vector<int>;

/// Reads the kernel's notation, such as "0-3,8". Stops at the first thing that it cannot read.
CpuSet parse_cpu_list(const std::string& text);
/// Writes ascending numbers in the same notation.
std::string format_ranges(const std::vector<int>& numbers);

/// Such as "1.5 GiB" or "80.0 MiB".
std::string format_bytes(std::int64_t bytes);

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
  std::int64_t wrong_sums = 0;       ///< In the test collective.
  std::int64_t host_free_bytes = 0;  ///< Within the job's memory limit, which ranks may share.
};

/// The outcome of a few training steps in one mode.
struct StepTrial {
  std::string mode;
  std::int64_t bytes = 0;        ///< Of each rank's gradient.
  double seconds = 0;            ///< For the fastest step, on its slowest rank.
  std::vector<int> wrong_ranks;  ///< Those that ended with wrong parameters.
  std::string error;             ///< Why the steps did not end, if they did not.
};

/// The outcome of a save and a restore.
struct FolderTrial {
  std::string path;
  std::int64_t bytes = 0;  ///< Of the test's checkpoint.
  double save_seconds = 0;
  double restore_seconds = 0;
  std::int64_t free_bytes = 0;  ///< On the folder's file system.
  std::string error;            ///< Empty if every rank got back what was saved.
};

/// What the job's own saves will need.
struct SaveNeeds {
  std::int64_t checkpoint_bytes = 0;  ///< 0 if it is not known.
  std::int64_t rank_bytes = 0;        ///< The host memory for one rank's snapshot.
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
  std::vector<StepTrial> steps = {};
  std::optional<FolderTrial> folder = {};
  SaveNeeds save = {};
};

}  // namespace lockstep::tools
