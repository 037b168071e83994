// Which array of a checkpoint goes into which tracked array.
#pragma once

#include "checkpoint/restore/loader.hpp"

namespace lockstep::detail::inline checkpoint {

/// Matches by path. Throws `ErrorCode::mismatch` with a list of the differences. A tracked
/// string matches bytes of any length.
std::vector<ReadItem> match_paths(const Source& source, const std::vector<TrackedArray>& arrays);

}  // namespace lockstep::detail::inline checkpoint
