#include "base/clock.hpp"

#include <mutex>

namespace lockstep::detail::inline base {

double running_time() {
  constexpr double longest_gap = 0.75, counted_of_a_gap = 0.1;
  static std::mutex mutex;
  static double last_call = now();
  static double suspended = 0;
  const std::scoped_lock lock(mutex);
  const double time = now();
  if (time - last_call > longest_gap) suspended += time - last_call - counted_of_a_gap;
  last_call = time;
  return time - suspended;
}

}  // namespace lockstep::detail::inline base
