// Reads checkpoints with no team, no MPI and no GPU.
#pragma once

#include <lockstep/types.hpp>

#include <string>

namespace lockstep {

namespace detail {
inline namespace checkpoint {
class Reader;
}
}  // namespace detail

/// An array in a checkpoint file.
struct ArrayInfo {
  std::string path;  ///< Within the file, such as "/parameters/fc1.weight". See `encode_name`.
  DType type = DType::f32;  ///< Of the elements.
  Shape shape;  ///< Per-rank state has one more extent, in front: the ranks that saved it.
};

/// A name as it appears in a path: "%" becomes "%25", "/" becomes "%2F" and a lone "." "%2E".
/// Local; no wait; no errors.
LOCKSTEP_API std::string encode_name(const std::string& name);

/// The paths of a folder's committed checkpoints, oldest first.
/// Local; waits for the disk; fails here: io.
LOCKSTEP_API std::vector<std::string> list_checkpoints(const std::string& folder);

/// One checkpoint, open for reading from any number of threads. Damage throws `ErrorCode::corrupt`.
class LOCKSTEP_API CheckpointFile {
 public:
  /// Opens a file, or the newest checkpoint of a folder, and checks all but its data.
  /// Local; waits for the disk; fails here: io, corrupt, unsupported.
  explicit CheckpointFile(const std::string& path);

  /// The path of the file that is open. Local; no wait; no errors.
  [[nodiscard]] const std::string& path() const;
  /// The size of the file. Local; no wait; no errors.
  [[nodiscard]] std::int64_t bytes() const;
  /// The version of the file's layout. Local; no wait; no errors.
  [[nodiscard]] int format_version() const;
  /// The step that it was saved at. Local; no wait; no errors.
  [[nodiscard]] std::int64_t step() const;
  /// The score that it was saved with, or NaN if it has none. Local; no wait; no errors.
  [[nodiscard]] double score() const;
  /// The size of the team that saved it. Local; no wait; no errors.
  [[nodiscard]] int ranks() const;
  /// The release of Lockstep that saved it. Local; no wait; no errors.
  [[nodiscard]] const std::string& library_version() const;
  /// UTC, such as "2026-01-31T12:00:00Z". Local; no wait; no errors.
  [[nodiscard]] const std::string& created() const;

  /// Its arrays, in order of their paths. Local; no wait; no errors.
  [[nodiscard]] const std::vector<ArrayInfo>& arrays() const;
  /// Null if there is no such array. Local; no wait; no errors.
  [[nodiscard]] const ArrayInfo* find(const std::string& array_path) const;

  /// Reads `count` elements of an array, from element `first` in row-major order, into host memory.
  /// They have the stored type, and their checksums are checked.
  /// Local; waits for the disk; fails here: invalid_argument, io, corrupt.
  void read(const std::string& array_path, void* data, std::int64_t first,
            std::int64_t count) const;
  /// Checks every checksum, in bounded memory.
  /// Local; waits for the disk; fails here: io, corrupt.
  void verify() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<const detail::Reader> state_;
};

}  // namespace lockstep
