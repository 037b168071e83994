// Which array of a file goes into which tracked array.
#pragma once

#include <optional>

#include "checkpoint/restore/loader.hpp"

namespace lockstep::detail {

/// For `restore`: by path. Throws `ErrorCode::mismatch` with a list of the differences. A tracked
/// string matches bytes of any length.
std::vector<ReadItem> match_paths(const Source& source, const std::vector<TrackedArray>& arrays);

struct NameMatch {
  std::vector<ReadItem> items;
  std::vector<std::string> missing;
};

/// For `load_parameters`: by name within `group`, or else within the group that has most of them.
/// A "." in a name also stands for a "/" between nested groups.
NameMatch match_names(const Source& source, const std::vector<TrackedArray>& arrays,
                      const std::optional<std::string>& group, bool strict);

}  // namespace lockstep::detail
