// `lockstep bench`: each suite races the library against its baselines, and checks the results.
#pragma once

#include <lockstep/team.hpp>

#include <string>
#include <vector>

namespace lockstep::bench {

struct Options {
  std::string suite;
  std::string only;          ///< Runs the cases whose names start with this.
  std::string json;          ///< Rewritten after every row, unless empty.
  std::string folder = ".";  ///< Where the suites that write files make a temporary folder.
  DeviceKind device = DeviceKind::automatic;
  bool thread_multiple = false;
  double seconds = 1;       ///< Rounds go on for this long in each case, once there are enough.
  std::int64_t shrink = 1;  ///< Divides the sizes.
};

std::vector<std::string> suite_names();

/// Initialises MPI and runs one suite on all ranks. Throws if a result is wrong.
void run(const Options& options);

}  // namespace lockstep::bench
