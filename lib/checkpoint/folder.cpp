#include "checkpoint/folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <lockstep/checkpoint_file.hpp>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <random>

#include "base/error.hpp"

namespace lockstep {
namespace detail::inline checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view temporary_prefix = ".lockstep-";
constexpr std::size_t temporary_digits = 16;

/// A hidden name that no other file has had.
std::string temporary_name(TemporaryFile::Kind kind) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{}", temporary_prefix, random(), random(),
                     kind == TemporaryFile::Kind::probe ? ".probe" : ".tmp");
}

bool is_temporary(const std::string& name) {
  const std::size_t stem = temporary_prefix.size() + temporary_digits;
  return name.starts_with(temporary_prefix) && name.size() > stem &&
         (name.substr(stem) == ".tmp" || name.substr(stem) == ".probe");
}

std::optional<std::int64_t> step_of(const std::string& name) {
  constexpr std::string_view prefix = "step-";
  std::int64_t step = -1;
  if (name.starts_with(prefix)) {
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
  }
  if (step < 0 || name != checkpoint_name(step)) return {};
  return step;
}

std::vector<std::string> names_of(const std::string& folder, bool directories) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::error_code left_to_the_reader;
    if (entry->is_directory(left_to_the_reader) == directories)
      names.push_back(entry->path().filename());
  }
  if (error) fail_io(error.value(), "list the folder", folder);
  return names;
}

std::vector<std::string> file_names(const std::string& folder) { return names_of(folder, false); }

void copy_and_sync(const File& from, File to) {
  std::vector<std::byte> buffer(std::size_t{4} << 20);
  const std::int64_t size = from.size();
  for (std::int64_t at = 0; at < size; at += std::ssize(buffer)) {
    const std::int64_t bytes = std::min(std::ssize(buffer), size - at);
    from.read(buffer.data(), bytes, at);
    to.write(buffer.data(), bytes, at);
  }
  to.finish();
}

}  // namespace

std::string checkpoint_name(std::int64_t step) { return fmt::format("step-{:09}.h5", step); }

std::string path_in(const std::string& folder, const std::string& name) {
  return fs::path(folder) / name;
}

std::string checkpoint_path(const std::string& folder, std::int64_t step) {
  return path_in(folder, checkpoint_name(step));
}

void require_named_step(const std::string& path, std::int64_t step, std::int64_t named) {
  if (step == named) return;
  fail(ErrorCode::mismatch, "\"{}\" holds step {}, not step {}. Give it back its name, {}.", path,
       step, named, checkpoint_name(step));
}

std::vector<std::int64_t> committed_steps(const std::string& folder) {
  std::vector<std::int64_t> steps;
  // A listing that overlaps a commit can miss both the new file and the pruned one.
  for (int listing = 0; listing < 2 && steps.empty(); ++listing) {
    for (const std::string& name : file_names(folder)) {
      if (const auto step = step_of(name)) steps.push_back(*step);
    }
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<std::int64_t> committed_steps_if_any(const std::string& folder) {
  std::error_code error;
  if (fs::is_directory(folder, error)) return committed_steps(folder);
  if (error && error != std::errc::no_such_file_or_directory)
    fail_io(error.value(), "examine", folder);
  return {};
}

std::vector<std::string> subfolder_names(const std::string& folder) {
  return names_of(folder, true);
}

std::string file_or_newest(const std::string& path) {
  std::error_code left_to_the_reader;
  if (!fs::is_directory(path, left_to_the_reader)) return path;
  const std::vector<std::string> paths = list_checkpoints(path);
  if (paths.empty()) fail(ErrorCode::io, "\"{}\" holds no checkpoint", path);
  return paths.back();
}

FileWatch::Identity FileWatch::identity() const {
  struct stat status = {};
  if (lstat(path_.c_str(), &status) != 0) return {};
  return {
      {static_cast<std::int64_t>(status.st_ino), status.st_mtim.tv_sec, status.st_mtim.tv_nsec}};
}

void retry_while_pruned(const std::string& folder, const std::function<bool()>& attempt) {
  constexpr int most_attempts = 1000;
  for (int i = 0; i < most_attempts; ++i) {
    if (attempt()) return;
  }
  fail(ErrorCode::io,
       "{} checkpoints in a row were removed from \"{}\" before they could be read. Let the job "
       "that saves there keep more of them.",
       most_attempts, folder);
}

void create_folder(const std::string& folder) {
  std::error_code error;
  const bool created = fs::create_directories(folder, error);
  if (error) fail_io(error.value(), "create the folder", folder);
  if (created) warn_on_error([&] { sync_folder(path_in(folder, "..")); });
}

void sync_folder(const std::string& folder) { File(folder, O_RDONLY | O_DIRECTORY).finish(); }

void remove_temporaries(const std::string& folder) {
  for (const std::string& name : file_names(folder)) {
    std::error_code ignored;
    if (is_temporary(name)) fs::remove(path_in(folder, name), ignored);
  }
}

void publish(const std::string& temporary, const std::string& folder, std::int64_t step) {
  const std::string path = path_in(folder, checkpoint_name(step));
  if (rename(temporary.c_str(), path.c_str()) != 0) fail_io(errno, "give the name", path);
  sync_folder(folder);
}

void publish_duplicate(const std::string& path, const std::string& folder, std::int64_t step) {
  // A link cannot replace a file, so it gets a temporary name first.
  const TemporaryFile temporary(folder, TemporaryFile::Kind::checkpoint, 0);
  const std::string duplicate = path_in(folder, temporary.name());
  temporary.remove();
  if (link(path.c_str(), duplicate.c_str()) != 0) {
    copy_and_sync(File::to_read(path), File(duplicate, O_WRONLY | O_CREAT | O_EXCL));
  }
  publish(duplicate, folder, step);
}

void move_checkpoints(const std::string& from, const std::vector<std::int64_t>& steps,
                      const std::string& to) {
  if (steps.empty()) return;
  create_folder(to);
  for (const std::int64_t step : steps) {
    const std::string path = checkpoint_path(from, step);
    if (rename(path.c_str(), checkpoint_path(to, step).c_str()) != 0)
      fail_io(errno, "set aside", path);
  }
  sync_folder(to);
  sync_folder(from);
}

std::string unused_aside_folder(const std::string& folder) {
  for (int number = 1;; ++number) {
    std::string path = path_in(folder, fmt::format("set-aside-{}", number));
    if (access(path.c_str(), F_OK) != 0) return path;
  }
}

std::string set_aside(const std::string& path) {
  std::string aside = path + ".damaged";
  for (int copy = 2; access(aside.c_str(), F_OK) == 0; ++copy) {
    aside = fmt::format("{}.damaged.{}", path, copy);
  }
  if (rename(path.c_str(), aside.c_str()) != 0) fail_io(errno, "set aside", path);
  return aside;
}

TemporaryFile::TemporaryFile(const std::string& folder, Kind kind, std::int64_t bytes)
    : name_(temporary_name(kind)), path_(path_in(folder, name_)) {
  const File file(path_, O_WRONLY | O_CREAT | O_EXCL);
  try {
    if (bytes > 0) file.resize(bytes);
  } catch (...) {
    remove();
    throw;
  }
}

void TemporaryFile::remove() const noexcept { unlink(path_.c_str()); }

}  // namespace detail::inline checkpoint

std::vector<std::string> list_checkpoints(const std::string& folder) {
  std::vector<std::string> paths;
  for (const std::int64_t step : detail::committed_steps(folder)) {
    paths.push_back(detail::path_in(folder, detail::checkpoint_name(step)));
  }
  return paths;
}

}  // namespace lockstep
