// The parser of the LOCKSTEP_* variables, for programs whose flags should be spelled the same way.
//
// Each function ignores white space around the text and letter case, except in a path. For bad text
// it throws an `Error` that says what was expected. None needs MPI or a team.
#pragma once

#include <lockstep/export.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

/// A time of 0 or more, such as "90", "250ms", "2 min" or "1.5h", or as SLURM writes it: "30:00",
/// "4:00:00" or "2-12". A bare number counts seconds, and "unlimited" is 10^9 of them.
/// Local; no wait; fails here: invalid_argument.
LOCKSTEP_API double parse_seconds(std::string_view text);

/// A size such as "4096", "25MiB" or "1GB". K, M and G are powers of 1,024, as in SLURM.
/// Local; no wait; fails here: invalid_argument.
LOCKSTEP_API std::int64_t parse_bytes(std::string_view text);

/// A whole number in base 10, such as "012" or "1e6", from `least` to `most`.
/// Local; no wait; fails here: invalid_argument.
LOCKSTEP_API std::int64_t parse_count(std::string_view text, std::int64_t least = 0,
                                      std::int64_t most = INT64_MAX);

/// "on", "yes", "true" or "1"; or "off", "no", "false", "none" or "0".
/// Local; no wait; fails here: invalid_argument.
LOCKSTEP_API bool parse_switch(std::string_view text);

/// The index of the text among `choices`, which are lower-case words such as "auto|cpu|cuda".
/// Local; no wait; fails here: invalid_argument.
LOCKSTEP_API int parse_choice(std::string_view text, std::string_view choices);

/// A path that is not blank. A leading "~" or "~user" is expanded, and a line ending is dropped. If
/// the path exists exactly as it is written, it is kept so, with a warning.
/// Local; waits for the disk; fails here: invalid_argument.
LOCKSTEP_API std::string parse_path(std::string_view text);

}  // namespace lockstep
