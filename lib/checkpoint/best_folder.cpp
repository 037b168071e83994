#include "checkpoint/best_folder.hpp"

#include <unistd.h>

#include <cerrno>
#include <cmath>

#include "base/error.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/format/metadata.hpp"

namespace lockstep::detail::inline checkpoint {

std::string best_folder_of(const std::string& folder) { return path_in(folder, "best"); }

BestFolder::BestFolder(const std::string& folder)
    : folder_(best_folder_of(folder)), others_(committed_steps_if_any(folder_)) {
  for (const std::int64_t step : others_) {
    const std::optional<double> score = read_labels(checkpoint_path(folder_, step)).score;
    if (score && std::isfinite(*score) && (!best_ || *score < best_->score)) best_ = {step, *score};
  }
  if (best_) std::erase(others_, best_->step);
}

void BestFolder::offer(const std::string& path, std::int64_t step, double score) {
  if (!std::isfinite(score)) return;
  create_folder(folder_);
  remove_temporaries(folder_);
  set_others_aside();
  if (best_ && best_->score <= score) return;
  publish_duplicate(path, folder_, step);
  const std::optional<Scored> old = std::exchange(best_, {{step, score}});
  if (old && old->step != step) remove(old->step);
}

void BestFolder::remove(std::int64_t step) const {
  const std::string path = checkpoint_path(folder_, step);
  if (unlink(path.c_str()) != 0 && errno != ENOENT) fail_io(errno, "remove the former best", path);
}

void BestFolder::set_others_aside() {
  if (others_.empty()) return;
  const std::string aside = unused_aside_folder(folder_);
  move_checkpoints(folder_, std::exchange(others_, {}), aside);
  warn(fmt::format("the checkpoints in \"{}\" that were not the best are now in \"{}\"", folder_,
                   aside));
}

}  // namespace lockstep::detail::inline checkpoint
