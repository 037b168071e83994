#include "checkpoint/rewind.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <lockstep/checkpoints.hpp>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <span>
#include <thread>

#include "base/error.hpp"
#include "checkpoint/best_folder.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/folder_lock.hpp"
#include "checkpoint/format/metadata.hpp"

namespace lockstep {
namespace detail::inline checkpoint {
namespace {

/// The last step that stays follows it, or -1 if none does.
constexpr std::string_view pending_prefix = ".lockstep-rewind.";

std::string pending_folder(const std::string& folder, std::int64_t step) {
  return path_in(folder, fmt::format("{}{}", pending_prefix, step));
}

std::vector<std::int64_t> steps_after(const std::string& folder, std::int64_t last) {
  std::vector<std::int64_t> steps = committed_steps_if_any(folder);
  std::erase_if(steps, [&](std::int64_t step) { return step <= last; });
  return steps;
}

/// Makes the checkpoint with the lowest score up to step `last` the best, if it is better.
void choose_best_again(const std::string& folder, std::int64_t last) {
  std::optional<std::pair<double, std::int64_t>> lowest;
  for (const std::int64_t step : committed_steps(folder)) {
    if (step > last) break;
    const std::optional<double> score = read_labels(checkpoint_path(folder, step)).score;
    if (score && std::isfinite(*score) && (!lowest || *score < lowest->first))
      lowest = {*score, step};
  }
  if (!lowest) return;
  BestFolder(folder).offer(checkpoint_path(folder, lowest->second), lowest->second, lowest->first);
}

/// Any part of this may have been done before. The newest file goes last, so that a reader that
/// does not take the lock sees the folder's newest step change only once.
void move_later_files(const std::string& folder, std::int64_t last) {
  const std::string pending = pending_folder(folder, last);
  const std::string best = best_folder_of(folder);
  move_checkpoints(best, steps_after(best, last), best_folder_of(pending));
  if (!committed_steps_if_any(best_folder_of(pending)).empty()) choose_best_again(folder, last);
  move_checkpoints(folder, steps_after(folder, last), pending);

  const std::string aside = unused_aside_folder(folder);
  if (rename(pending.c_str(), aside.c_str()) != 0) fail_io(errno, "give the name", aside);
  sync_folder(folder);
  warn(fmt::format("the checkpoints {} were set aside in \"{}\"",
                   last < 0 ? "of the run before" : fmt::format("after step {}", last), aside));
}

void set_aside_after(const std::string& folder, std::int64_t last) {
  if (steps_after(folder, last).empty() && steps_after(best_folder_of(folder), last).empty())
    return;
  create_folder(pending_folder(folder, last));
  move_later_files(folder, last);
}

std::string this_host() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

std::string find_checkpoint(const std::string& folder, std::int64_t step) {
  std::vector<std::int64_t> steps = committed_steps(folder);
  if (std::ranges::binary_search(steps, step)) return checkpoint_path(folder, step);
  const std::vector<std::int64_t> best = committed_steps_if_any(best_folder_of(folder));
  if (std::ranges::binary_search(best, step)) return checkpoint_path(best_folder_of(folder), step);

  constexpr std::size_t most_shown = 20;
  const auto shown = std::span(steps).last(std::min(steps.size(), most_shown));
  fail(ErrorCode::invalid_argument, "cannot rewind \"{}\" to step {}, which it does not hold. {}{}",
       folder, step,
       steps.empty() ? "It has no checkpoints."
                     : fmt::format("Its newest steps are {}.", fmt::join(shown, ", ")),
       best.empty() ? "" : fmt::format(" Its best is step {}.", best.back()));
}

void rewind_to(const std::string& folder, std::int64_t step) {
  finish_rewind(folder);
  const std::string path = find_checkpoint(folder, step);
  if (path != checkpoint_path(folder, step)) publish_duplicate(path, folder, step);
  set_aside_after(folder, step);
}

void rewind_to_start(const std::string& folder) {
  finish_rewind(folder);
  set_aside_after(folder, -1);
}

std::string set_damaged_aside(const std::string& folder, std::int64_t step) {
  const std::string path = checkpoint_path(folder, step);
  const std::string link = checkpoint_path(best_folder_of(folder), step);
  std::error_code no_such_best;
  if (std::filesystem::equivalent(path, link, no_such_best)) {
    warn(fmt::format("the best checkpoint was damaged, and is now \"{}\"", set_aside(link)));
    choose_best_again(folder, step - 1);
  }
  return set_aside(path);
}

void finish_rewind(const std::string& folder) {
  for (const std::string& name : subfolder_names(folder)) {
    if (!name.starts_with(pending_prefix)) continue;
    std::int64_t last = 0;
    std::from_chars(name.data() + pending_prefix.size(), name.data() + name.size(), last);
    if (path_in(folder, name) == pending_folder(folder, last)) move_later_files(folder, last);
  }
}

}  // namespace detail::inline checkpoint

void rewind_folder(const std::string& folder, std::int64_t step) {
  // This comes before the lock, which would create a folder whose name was mistyped.
  detail::find_checkpoint(folder, step);
  constexpr double patience = 5;
  detail::FolderLock lock(folder, detail::this_host(), patience);
  while (!lock.try_acquire()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  detail::finish_rewind(folder);

  const CheckpointFile file(detail::find_checkpoint(folder, step));
  detail::require_named_step(file.path(), file.step(), step);
  file.verify();
  lock.require_held();
  detail::rewind_to(folder, step);
}

}  // namespace lockstep
