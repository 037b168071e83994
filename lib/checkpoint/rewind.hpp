// Takes a folder of checkpoints back to an earlier step, without deleting anything.
//
// Several files cannot be moved at once. So a rewind first makes a hidden sub-folder whose name
// holds the step, and from then on it counts as done: if its job dies, the next one to take the
// folder's lock moves the remaining files. The sub-folder gets its visible name last.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep::detail::inline checkpoint {

/// The path of the checkpoint of `step`, which may be in the folder or be its best. Throws, with
/// the steps that there are, if it is neither.
std::string find_checkpoint(const std::string& folder, std::int64_t step);

// Only the holder of the folder's lock may call these. They call HDF5, and a rewind first finishes
// one that was interrupted.

/// Makes `step` the folder's newest checkpoint, and sets a later best aside too.
void rewind_to(const std::string& folder, std::int64_t step);
/// Sets all checkpoints aside, and the best.
void rewind_to_start(const std::string& folder);
/// Renames a damaged checkpoint, and returns its new path. If the best is a link to it, an earlier
/// checkpoint takes that place.
std::string set_damaged_aside(const std::string& folder, std::int64_t step);
/// Finishes a rewind that was interrupted, if there is one.
void finish_rewind(const std::string& folder);

}  // namespace lockstep::detail::inline checkpoint
