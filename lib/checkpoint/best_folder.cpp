#include "checkpoint/best_folder.hpp"

#include <unistd.h>

#include <cerrno>
#include <cmath>

#include "base/error.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/format/metadata.hpp"

namespace lockstep::detail::inline checkpoint {

std::string best_folder_of(const std::string& folder) { return path_in(folder, "best"); }

BestFolder::BestFolder(const std::string& folder) : folder_(best_folder_of(folder)) {
  std::vector<std::int64_t> beaten;
  for (const std::int64_t step : committed_steps_if_any(folder_)) {
    const std::optional<double> score = read_labels(checkpoint_path(folder_, step)).score;
    if (!score || !std::isfinite(*score)) {
      unscored_.push_back(step);
    } else if (best_ && best_->score <= *score) {
      beaten.push_back(step);
    } else {
      if (best_) beaten.push_back(best_->step);
      best_ = {step, *score};
    }
  }
  for (const std::int64_t step : beaten) remove(step);
  // Without a scored file, the sub-folder may be one that another `Checkpoints` is saving to.
  if (best_) remove_temporaries(folder_);
}

void BestFolder::offer(const std::string& path, std::int64_t step, double score) {
  if (!std::isfinite(score) || (best_ && best_->score <= score)) return;
  create_folder(folder_);
  remove_temporaries(folder_);
  set_unscored_aside();
  publish_duplicate(path, folder_, step);
  const std::optional<Scored> old = std::exchange(best_, {{step, score}});
  if (old && old->step != step) remove(old->step);
}

void BestFolder::remove(std::int64_t step) const {
  const std::string path = checkpoint_path(folder_, step);
  if (unlink(path.c_str()) != 0 && errno != ENOENT) fail_io(errno, "remove the former best", path);
}

void BestFolder::set_unscored_aside() {
  if (unscored_.empty()) return;
  const std::string aside = unused_aside_folder(folder_);
  move_checkpoints(folder_, std::exchange(unscored_, {}), aside);
  warn(fmt::format("the checkpoints in \"{}\" that were damaged or had no score are now in \"{}\"",
                   folder_, aside));
}

}  // namespace lockstep::detail::inline checkpoint
