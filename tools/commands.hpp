// The subcommands of `lockstep`. Each returns its exit status, or throws. Only main.cpp parses
// arguments, and only a subcommand that needs MPI initialises it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::tools {

/// Describes a checkpoint, or lists a folder of them.
int inspect(const std::string& path, bool json);
/// Sets aside the checkpoints after `step`, so that the next job resumes from it.
int rewind(const std::string& folder, std::int64_t step);
/// Checks every checksum of a checkpoint, or of each one in a folder.
int verify(const std::string& path);
/// Compares all arrays, or those at or under the paths in `only`. A folder stands for its newest
/// checkpoint.
int diff(const std::string& first, const std::string& second, const std::vector<std::string>& only);
/// Prints "HOST CAUSE" for each host that a failure report names.
int blame(const std::string& path);

}  // namespace lockstep::tools
