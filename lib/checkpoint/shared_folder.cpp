#include "checkpoint/shared_folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <tuple>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "checkpoint/folder.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

namespace fs = std::filesystem;

/// By default an NFS client remembers a failed lookup for up to 60 s.
double lookup_cache_seconds(Agreement& agreement) {
  return std::min(65.0, agreement.monitor().watchdog().timeout());
}

/// Opening a folder makes an NFS client ask whether it has changed, and forget its lookups if so.
void revalidate_folders_above(const std::string& path) {
  fs::path folder;
  for (const fs::path& part : fs::path(path).parent_path()) {
    folder /= part;
    const File opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), folder);
  }
}

/// Whether the server, and not merely a cache, lacks the folder. `mkdir` always asks the server,
/// and its answer replaces a cached one. What it creates here is removed again.
bool is_really_absent(const std::string& folder) {
  std::vector<fs::path> created;
  bool refused = false;
  fs::path path;
  for (const fs::path& part : fs::path(folder)) {
    path /= part;
    if (mkdir(path.c_str(), 0777) == 0) {
      created.push_back(path);
    } else {
      refused = refused || errno == EACCES || errno == EPERM || errno == EROFS;
    }
  }
  const bool absent = refused || !created.empty();
  for (; !created.empty(); created.pop_back()) rmdir(created.back().c_str());
  return absent;
}

/// Collective. Calls `open_file` on every rank. A rank other than 0 that finds no file tries again,
/// for as many seconds as `patience` says. Rank 0 opens it each time, to notice if it is removed.
File open_patiently(Agreement& agreement, const std::string& path,
                    const std::function<File()>& open_file,
                    const std::function<double()>& patience) {
  const double start = running_time();
  File file;
  for (bool warned = false;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    agreement.agree([&] {
      if (file.is_open() && agreement.rank() > 0) return;
      try {
        file = open_file();
      } catch (const IoError& error) {
        if (agreement.rank() == 0 || (error.number != ENOENT && error.number != ESTALE)) throw;
        revalidate_folders_above(path);
        if (running_time() - start >= patience()) file = open_file();
      }
    });
    const int missing =
        static_cast<int>(agreement.allreduce(file.is_open() ? 0 : agreement.rank(), MPI_MAX));
    if (missing == 0) return file;
    if (missing == agreement.rank() && running_time() - start > 5 && !std::exchange(warned, true)) {
      warn(
          fmt::format("{} does not see \"{}\", which rank 0 does. It waits, in case its node has "
                      "cached that the file is missing.",
                      agreement.monitor().who(), path));
    }
  }
}

File open_probe(Agreement& agreement, const std::string& folder, const std::string& path) {
  // The probe's own name is new, so only the lookup of its folder can have been cached for long.
  const auto patience = [&] {
    std::error_code ignored;
    if (fs::is_directory(folder, ignored)) return lookup_cache_seconds(agreement) / 16;
    return is_really_absent(folder) ? 0 : lookup_cache_seconds(agreement);
  };
  try {
    return open_patiently(agreement, path, [&] { return File(path, O_RDWR); }, patience);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::io) throw;
    fail(ErrorCode::io,
         "the folder \"{}\" that rank 0 has on {} is not the same for every rank: {} Checkpoints "
         "need a "
         "file system that all nodes share.",
         folder, agreement.hosts()[0], error.message());
  }
}

/// A few ranks, spread evenly from the first to the last, each write a page of the probe.
class WriteProbe {
 public:
  explicit WriteProbe(Agreement& agreement)
      : agreement_(agreement), writers_(std::min(agreement.size(), 16)) {}

  /// Collective. Runs `action`. A lack of space only spoils the test, since the job may still
  /// restore, and a save will report it.
  void attempt(const std::function<void()>& action) {
    agreement_.agree([&] {
      try {
        if (!spoiled_) action();
      } catch (const IoError& error) {
        if (error.number != ENOSPC && error.number != EDQUOT && error.number != EFBIG) throw;
        spoiled_ = true;
      }
    });
    spoiled_ = agreement_.allreduce(spoiled_ ? 1 : 0, MPI_MAX) != 0;
  }

  [[nodiscard]] std::int64_t bytes() const { return writers_ * page_; }
  [[nodiscard]] bool writes_here() const { return own_page() < writers_; }

  [[nodiscard]] std::string read(const File& file) const {
    std::string contents(bytes(), '\0');
    file.read(contents.data(), bytes(), 0);
    return contents;
  }
  void write(File& file) const {
    file.write(std::string(page_, 'x').data(), page_, own_page() * page_);
    file.finish();
  }
  /// The first rank whose page is not in the file, or -1.
  [[nodiscard]] int lost_rank(const File& file) const {
    const std::size_t gap = read(file).find_first_not_of('x');
    return gap == std::string::npos ? -1 : rank_of(static_cast<int>(gap / page_));
  }

 private:
  [[nodiscard]] int rank_of(int page) const {
    return page * (agreement_.size() - 1) / std::max(writers_ - 1, 1);
  }
  [[nodiscard]] int own_page() const {
    int page = 0;
    while (page < writers_ && rank_of(page) != agreement_.rank()) ++page;
    return page;
  }

  Agreement& agreement_;
  const int writers_;
  const std::int64_t page_ = sysconf(_SC_PAGESIZE);
  bool spoiled_ = false;
};

}  // namespace

File open_shared_file(Agreement& agreement, const std::string& path) {
  return open_patiently(
      agreement, path, [&] { return File::to_read(path); },
      [&] { return lookup_cache_seconds(agreement); });
}

void require_shared_folder(Agreement& agreement, const std::string& folder) {
  const bool root = agreement.rank() == 0;
  WriteProbe probe(agreement);
  std::optional<TemporaryFile> owner;
  probe.attempt([&] {
    if (!root) return;
    owner.emplace(folder, TemporaryFile::Kind::probe, 0);
    File(path_in(folder, owner->name()), O_WRONLY).resize(probe.bytes());
  });
  const std::string name = agreement.broadcast(owner ? owner->name() : "", 0);
  if (name.empty()) return;
  const std::string path = path_in(folder, name);
  File file = open_probe(agreement, folder, path);

  // All read before any writes, so that a mount that uploads whole files has a stale copy to
  // upload.
  probe.attempt([&] {
    if (probe.writes_here()) std::ignore = probe.read(file);
  });
  probe.attempt([&] {
    File closed_here = std::move(file);
    if (probe.writes_here()) probe.write(closed_here);
  });
  probe.attempt([&] {
    const int lost = root ? probe.lost_rank(File(path, O_RDONLY)) : -1;
    if (lost < 0) return;
    fail(
        ErrorCode::io,
        "several ranks wrote parts of one file in \"{}\", and the part from rank {} ({}) was lost. "
        "A mount that uploads whole files, such as s3fs, cannot take checkpoints from more than "
        "one node. Save to a shared file system, and copy the checkpoints from there.",
        folder, lost, agreement.hosts()[lost]);
  });
}

}  // namespace lockstep::detail::inline checkpoint
