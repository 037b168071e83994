#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep::tools {

struct DoctorOptions {
  bool json = false;
  /// The size of the test model. By default it fills two whole buckets and parts of two more.
  std::int64_t model_bytes = std::int64_t{64} << 20;
  std::optional<std::string> folder;  ///< Where the job will keep its checkpoints.
  /// The size of the job's checkpoints. If 0, that of the newest in `folder`.
  std::int64_t checkpoint_bytes = 0;
};

/// Reports on the job's placement, and tries its steps and its folder. Initialises MPI.
int doctor(const DoctorOptions& options);

}  // namespace lockstep::tools
