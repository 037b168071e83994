#include "checkpoint/save/retention.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <limits>

#include "base/error.hpp"
#include "checkpoint/folder.hpp"

namespace lockstep::detail::inline checkpoint {

// A folder that is never pruned may hold thousands of files, of which only the newest is at risk.
Retention::Retention(const std::string& folder, std::int64_t keep)
    : folder_(folder),
      keep_(keep),
      history_(folder, keep > 0 ? std::numeric_limits<std::int64_t>::max() : 1) {}

void Retention::require_replaceable(std::int64_t step, const NonFinite& arrays) {
  if (!history_.is_better(step, arrays)) return;
  fail(ErrorCode::not_finite,
       "values in {} are not finite, so it may not replace the better checkpoint of the same step.",
       describe_arrays(arrays));
}

void Retention::prune(std::int64_t step, const NonFinite& arrays) noexcept {
  warn_on_error([&] {
    history_.record(step, arrays);
    const std::set<std::int64_t> good = history_.last_good(arrays);
    warn_of_divergence(step, arrays, good);
    if (keep_ == 0) return;
    const std::vector<std::int64_t> steps = committed_steps(folder_);
    for (std::int64_t i = 0; i < std::ssize(steps) - keep_; ++i) {
      if (!good.contains(steps[i])) warn_on_error([&] { remove(steps[i]); });
    }
  });
}

void Retention::warn_of_divergence(std::int64_t step, const NonFinite& arrays,
                                   const std::set<std::int64_t>& good) {
  if (good.empty() && !includes_trained_state(arrays)) return warned_with_.reset();
  if (std::exchange(warned_with_, good) == good) return;
  warn(fmt::format(
      "step {} was saved to \"{}\" with values that are not finite (NaN or infinity), in {}. {}",
      step, folder_, describe_arrays(arrays),
      good.empty()
          ? "No earlier checkpoint there is known to be better."
          : fmt::format("Step {} is from before that, and will not be pruned.", *good.begin())));
}

// The file's blocks are freed when it is closed, so holding it open postpones that work.
void Retention::remove(std::int64_t step) {
  constexpr std::size_t most_held_open = 8;
  const std::string path = path_in(folder_, checkpoint_name(step));
  File held(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC), path);
  if (unlink(path.c_str()) != 0 && errno != ENOENT)
    fail_io(errno, "remove the old checkpoint", path);
  history_.forget(step);
  if (pruned_.size() < most_held_open) pruned_.push_back(std::move(held));
}

}  // namespace lockstep::detail::inline checkpoint
