#pragma once

#include "checkpoint/format/source.hpp"
#include "control/agreement.hpp"

namespace lockstep::detail::inline checkpoint {

/// Collective. Opens the safetensors model that `path` names: a file, an index, or a folder that
/// has one of those and no checkpoint. Null if `path` names something else. The tensor NAME is the
/// array "/NAME". All ranks get the same export, even while a new one replaces it.
std::unique_ptr<Source> open_safetensors(Agreement& agreement, const std::string& path);

}  // namespace lockstep::detail::inline checkpoint
