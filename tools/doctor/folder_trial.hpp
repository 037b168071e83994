#pragma once

#include "survey.hpp"
#include "test_model.hpp"

namespace lockstep::tools {

/// Collective. Saves, verifies and restores a checkpoint in a new folder inside `path`, or inside
/// the nearest folder above it that exists, and removes that again. So it takes no lock and touches
/// no file of a job that is using `path`.
FolderTrial try_folder(Team& team, const TestModel& shape, const std::string& path);

/// The size of the newest checkpoint in a folder, or 0 if there is none.
std::int64_t newest_checkpoint_bytes(const std::string& path);

}  // namespace lockstep::tools
