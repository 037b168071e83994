// The files of a folder of checkpoints. Nothing here touches a name that the library did not give.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "checkpoint/format/file.hpp"

namespace lockstep::detail::inline checkpoint {

/// Such as "step-000000500.h5".
std::string checkpoint_name(std::int64_t step);
std::string path_in(const std::string& folder, const std::string& name);
std::string checkpoint_path(const std::string& folder, std::int64_t step);
/// Throws unless the step in a file is the one in its name. The folder is ordered by name, so a run
/// that resumed from a renamed file could not save again.
void require_named_step(const std::string& path, std::int64_t step, std::int64_t named);

/// The steps of the committed checkpoints, ascending.
std::vector<std::int64_t> committed_steps(const std::string& folder);
/// The same for a folder that may not exist.
std::vector<std::int64_t> committed_steps_if_any(const std::string& folder);
std::vector<std::string> subfolder_names(const std::string& folder);
/// `path` itself, or the newest checkpoint if it is a folder.
std::string file_or_newest(const std::string& path);

/// Tells whether a file that could not be read was meanwhile pruned or replaced by a running job.
/// The reader then lists the folder again.
class FileWatch {
 public:
  explicit FileWatch(std::string path) : path_(std::move(path)), before_(identity()) {}
  [[nodiscard]] bool changed() const { return !before_ || identity() != before_; }

 private:
  using Identity = std::optional<std::array<std::int64_t, 3>>;
  [[nodiscard]] Identity identity() const;

  std::string path_;
  Identity before_;
};

/// Calls `attempt` until it returns true. It returns false if its file changed under it.
void retry_while_pruned(const std::string& folder, const std::function<bool()>& attempt);

/// Creates the folder, and any above it, unless it exists.
void create_folder(const std::string& folder);
/// Makes the folder's list of names survive a loss of power.
void sync_folder(const std::string& folder);
/// Removes the temporary files of jobs that died. Only the holder of the folder's lock may call it.
void remove_temporaries(const std::string& folder);
/// Gives a synced file its checkpoint's name, in a way that survives a loss of power.
void publish(const std::string& temporary, const std::string& folder, std::int64_t step);
/// The same for a file that keeps its present name too. It makes a hard link where the file system
/// has them, and otherwise a copy.
void publish_duplicate(const std::string& path, const std::string& folder, std::int64_t step);
/// Moves checkpoints, in the order given, to a folder that it creates if there are any.
void move_checkpoints(const std::string& from, const std::vector<std::int64_t>& steps,
                      const std::string& to);
/// The first of the sub-folders "set-aside-1", "set-aside-2" and so on that does not exist.
std::string unused_aside_folder(const std::string& folder);
/// Renames a damaged checkpoint so that it is neither tried nor replaced. Returns its new path.
std::string set_aside(const std::string& path);

/// A file that is removed at the end of its life, unless it was renamed by then.
class TemporaryFile {
 public:
  /// A checkpoint that is being written, or a test of the file system.
  enum class Kind { checkpoint, probe };

  TemporaryFile(const std::string& folder, Kind kind, std::int64_t bytes);
  ~TemporaryFile() { remove(); }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }
  void remove() const noexcept;

 private:
  std::string name_;
  std::string path_;
};

}  // namespace lockstep::detail::inline checkpoint
