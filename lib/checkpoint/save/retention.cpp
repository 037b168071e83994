#include "checkpoint/save/retention.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <limits>

#include "base/error.hpp"
#include "checkpoint/folder.hpp"

namespace lockstep::detail::inline checkpoint {

// A folder that is never pruned may hold thousands of files, of which only the newest is at risk.
Retention::Retention(const std::string& folder, std::int64_t keep, std::int64_t keep_every)
    : folder_(folder),
      keep_(keep),
      keep_every_(keep_every),
      history_(folder, keep > 0 ? std::numeric_limits<std::int64_t>::max() : 1) {
  const std::vector<std::int64_t> steps = committed_steps(folder);
  for (const std::int64_t step : steps) {
    if (keep == 0 && step != steps.back()) continue;
    try {
      if (read_labels(checkpoint_path(folder, step)).permanent) permanent_.insert(step);
    } catch (const Error&) {
      permanent_.insert(step);  // It may be, so this job leaves it alone.
    }
  }
  try {
    best_.emplace(folder);
  } catch (const Error&) {
    // Only a save with a score needs it. That tries again, and reports the error.
  }
}

bool Retention::is_permanent(std::int64_t step) const {
  if (permanent_.contains(step)) return true;
  if (keep_every_ == 0) return false;
  const std::vector<std::int64_t> steps = committed_steps(folder_);
  const auto later = std::ranges::lower_bound(steps, step);
  const std::int64_t previous = later == steps.begin() ? 0 : *std::prev(later);
  return step % keep_every_ == 0 || step / keep_every_ > previous / keep_every_;
}

Labels Retention::label(std::int64_t step, std::optional<double> score) {
  if (score && !best_) warn_on_error([&] { best_.emplace(folder_); });
  if (score && !std::isfinite(*score) && !std::exchange(warned_of_score_, true)) {
    warn(fmt::format(
        "step {} has the score {}. A score that is not finite never counts as the best.", step,
        *score));
  }
  return {.score = score, .permanent = is_permanent(step)};
}

void Retention::keep_if_best(const std::string& path, std::int64_t step, const Labels& labels) {
  if (!labels.score || !best_) return;
  try {
    best_->offer(path, step, *labels.score);
  } catch (const Error& error) {
    warn(fmt::format("step {} could not be kept as the best: {}", step, error.message()));
  }
}

void Retention::require_replaceable(std::int64_t step, const NonFinite& arrays) {
  if (!history_.is_better(step, arrays)) return;
  fail(ErrorCode::not_finite,
       "values in {} are not finite, so it may not replace the better checkpoint of the same step.",
       describe_arrays(arrays));
}

void Retention::prune(std::int64_t step, const Labels& labels, const NonFinite& arrays) noexcept {
  warn_on_error([&] {
    if (labels.permanent) permanent_.insert(step);
    history_.record(step, arrays);
    const std::set<std::int64_t> good = history_.last_good(arrays);
    warn_of_divergence(step, arrays, good);
    if (keep_ == 0) return;
    const std::vector<std::int64_t> steps = committed_steps(folder_);
    for (std::int64_t i = 0; i < std::ssize(steps) - keep_; ++i) {
      if (good.contains(steps[i]) || permanent_.contains(steps[i])) continue;
      warn_on_error([&] { remove(steps[i]); });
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
