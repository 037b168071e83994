#pragma once

#include <chrono>

namespace lockstep::detail::inline base {

/// Seconds on a clock that never goes back, from an arbitrary start.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The clock of deadlines. It is `now`, less the time in which this process was suspended, as when
/// a scheduler stops the whole job. It takes any long gap between two calls for a suspension, so
/// some thread must call it several times a second while a deadline runs.
double running_time();

}  // namespace lockstep::detail::inline base
