#pragma once

#include <chrono>

namespace lockstep::detail {

/// Seconds on a clock that never goes back, from an arbitrary start.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace lockstep::detail
