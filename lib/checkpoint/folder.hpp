// The files of a folder of checkpoints. Nothing here touches a name that the library did not give.
#pragma once

#include <vector>

#include "checkpoint/format/file.hpp"

namespace lockstep::detail {

/// Such as "step-000000500.h5".
std::string checkpoint_name(std::int64_t step);
/// A hidden name that no other file has had.
std::string temporary_name();
std::string path_in(const std::string& folder, const std::string& name);

/// The steps of the committed checkpoints, ascending.
std::vector<std::int64_t> committed_steps(const std::string& folder);
/// `path` itself, or the newest checkpoint if it is a folder.
std::string file_or_newest(const std::string& path);

/// Gives a synced file its checkpoint's name, in a way that survives a loss of power.
void publish(const std::string& temporary, const std::string& folder, std::int64_t step);
/// Removes all but the newest `keep` checkpoints, and only warns of a failure. Freeing a large
/// file's blocks takes seconds, and is put off until the result is destroyed.
std::vector<File> prune(const std::string& folder, std::int64_t keep);
/// Renames a damaged checkpoint so that it is neither tried nor replaced. Returns its new path.
std::string set_aside(const std::string& path);

/// The right to save to a folder. The kernel withdraws it when its holder dies.
class FolderLock {
 public:
  /// Creates the folder, waits up to `patience` seconds for another holder, and removes the
  /// temporary files of jobs that died.
  FolderLock(const std::string& folder, const std::string& host, double patience);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  File file_;
};

/// A file that is removed at the end of its life, unless it was renamed by then.
class TemporaryFile {
 public:
  TemporaryFile(const std::string& folder, std::int64_t bytes);
  ~TemporaryFile() { remove(); }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }
  void remove() const noexcept;

 private:
  std::string name_;
  std::string path_;
};

}  // namespace lockstep::detail
