#include "checkpoint/folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <lockstep/checkpoint_file.hpp>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <random>
#include <thread>

#include "base/clock.hpp"
#include "base/error.hpp"

namespace lockstep {
namespace detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view temporary_prefix = ".lockstep-";
constexpr std::string_view temporary_suffix = ".tmp";
constexpr std::size_t temporary_digits = 16;

bool is_temporary(const std::string& name) {
  return name.starts_with(temporary_prefix) && name.ends_with(temporary_suffix) &&
         name.size() == temporary_prefix.size() + temporary_digits + temporary_suffix.size();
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

std::vector<std::string> file_names(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::error_code left_to_the_reader;
    if (!entry->is_directory(left_to_the_reader)) names.push_back(entry->path().filename());
  }
  if (error) fail_io(error.value(), "list the folder", folder);
  return names;
}

void sync_folder(const std::string& folder) { File(folder, O_RDONLY | O_DIRECTORY).finish(); }

void remove_temporaries(const std::string& folder, std::chrono::hours least_age) {
  for (const std::string& name : file_names(folder)) {
    if (!is_temporary(name)) continue;
    const std::string path = path_in(folder, name);
    std::error_code ignored;
    if (least_age.count() == 0 ||
        fs::last_write_time(path, ignored) < fs::file_time_type::clock::now() - least_age) {
      fs::remove(path, ignored);
    }
  }
}

enum class Locking { held, busy, unsupported };

Locking try_lock(const File& file) {
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0) return Locking::held;
  if (errno == EWOULDBLOCK || errno == EINTR) return Locking::busy;
  // Lustre says ENOSYS, NFS ENOLCK, and Cray's DVS has a number of its own.
  return Locking::unsupported;
}

/// What the holder of a lock wrote into it, as far as it can be read.
std::string holder_of(const File& lock) {
  std::string holder(200, '\0');
  holder.resize(std::max<ssize_t>(pread(lock.descriptor(), holder.data(), holder.size(), 0), 0));
  return holder.empty() ? "unknown" : holder.substr(0, holder.find('\n'));
}

}  // namespace

std::string checkpoint_name(std::int64_t step) { return fmt::format("step-{:09}.h5", step); }

std::string temporary_name() {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{}", temporary_prefix, random(), random(), temporary_suffix);
}

std::string path_in(const std::string& folder, const std::string& name) {
  return fs::path(folder) / name;
}

std::vector<std::int64_t> committed_steps(const std::string& folder) {
  std::vector<std::int64_t> steps;
  for (const std::string& name : file_names(folder)) {
    if (const auto step = step_of(name)) steps.push_back(*step);
  }
  std::ranges::sort(steps);
  return steps;
}

std::string file_or_newest(const std::string& path) {
  std::error_code left_to_the_reader;
  if (!fs::is_directory(path, left_to_the_reader)) return path;
  const std::vector<std::string> paths = list_checkpoints(path);
  if (paths.empty()) fail(ErrorCode::io, "\"{}\" holds no checkpoint", path);
  return paths.back();
}

void publish(const std::string& temporary, const std::string& folder, std::int64_t step) {
  const std::string path = path_in(folder, checkpoint_name(step));
  if (rename(temporary.c_str(), path.c_str()) != 0) fail_io(errno, "give the name", path);
  sync_folder(folder);
}

std::vector<File> prune(const std::string& folder, std::int64_t keep) {
  constexpr std::size_t most_held_open = 8;
  std::vector<File> removed;
  if (keep == 0) return removed;
  warn_on_error([&] {
    const std::vector<std::int64_t> steps = committed_steps(folder);
    for (std::int64_t i = 0; i < std::ssize(steps) - keep; ++i) {
      const std::string path = path_in(folder, checkpoint_name(steps[i]));
      File held(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC), path);
      if (unlink(path.c_str()) != 0 && errno != ENOENT) {
        warn_on_error([&, code = errno] { fail_io(code, "remove the old checkpoint", path); });
      }
      if (removed.size() < most_held_open) removed.push_back(std::move(held));
    }
  });
  return removed;
}

std::string set_aside(const std::string& path) {
  std::string aside = path + ".damaged";
  for (int copy = 2; access(aside.c_str(), F_OK) == 0; ++copy) {
    aside = fmt::format("{}.damaged.{}", path, copy);
  }
  if (rename(path.c_str(), aside.c_str()) != 0) fail_io(errno, "set aside", path);
  return aside;
}

FolderLock::FolderLock(const std::string& folder, const std::string& host, double patience) {
  using namespace std::chrono_literals;
  std::error_code error;
  const bool created = fs::create_directories(folder, error);
  if (error) fail_io(error.value(), "create the folder", folder);
  if (created) warn_on_error([&] { sync_folder(path_in(folder, "..")); });
  file_ = File(path_in(folder, ".lockstep-lock"), O_RDWR | O_CREAT | O_NOFOLLOW);

  // The ranks of a job that was just killed may need a moment to die.
  const double deadline = now() + patience;
  Locking locking = Locking::busy;
  while ((locking = try_lock(file_)) == Locking::busy) {
    if (now() > deadline) {
      fail(ErrorCode::io,
           "another job is saving to \"{}\" ({}). Wait for it to end, choose another folder, or "
           "set CheckpointOptions::read_only if this job only restores.",
           folder, holder_of(file_));
    }
    std::this_thread::sleep_for(50ms);
  }
  if (locking == Locking::unsupported) {
    warn(
        fmt::format("the file system of \"{}\" has no flock, so nothing stops a second job from "
                    "saving there too",
                    folder));
  }
  remove_temporaries(folder, locking == Locking::held ? 0h : 24h);

  // This only improves a second job's error message, so a failed write is ignored.
  const std::string holder = fmt::format("process {} on {}\n", getpid(), host);
  std::ignore = ftruncate(file_.descriptor(), 0) == 0 &&
                pwrite(file_.descriptor(), holder.data(), holder.size(), 0) > 0;
}

// Closing is not enough: a child that the host program has forked shares the lock.
FolderLock::~FolderLock() { flock(file_.descriptor(), LOCK_UN); }

TemporaryFile::TemporaryFile(const std::string& folder, std::int64_t bytes)
    : name_(temporary_name()), path_(path_in(folder, name_)) {
  const File file(path_, O_WRONLY | O_CREAT | O_EXCL);
  try {
    file.resize(bytes);
  } catch (...) {
    remove();
    throw;
  }
}

void TemporaryFile::remove() const noexcept { unlink(path_.c_str()); }

}  // namespace detail

std::vector<std::string> list_checkpoints(const std::string& folder) {
  std::vector<std::string> paths;
  for (const std::int64_t step : detail::committed_steps(folder)) {
    paths.push_back(detail::path_in(folder, detail::checkpoint_name(step)));
  }
  return paths;
}

}  // namespace lockstep
