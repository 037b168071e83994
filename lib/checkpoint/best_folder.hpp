#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail::inline checkpoint {

/// The sub-folder "best" of a folder of checkpoints.
std::string best_folder_of(const std::string& folder);

/// Keeps the checkpoint with the lowest finite score in that sub-folder. Only the holder of the
/// outer folder's lock may have one.
class BestFolder {
 public:
  /// Reads the scores of what is there, and changes nothing. Nothing else here calls HDF5.
  explicit BestFolder(const std::string& folder);

  /// Makes the synced file at `path` the best, if its score is finite and the lowest so far. The
  /// new file is in place before the old one goes, so that a reader always finds one of them.
  void offer(const std::string& path, std::int64_t step, double score);

 private:
  struct Scored {
    std::int64_t step;
    double score;
  };

  void remove(std::int64_t step) const;
  void set_others_aside();

  std::string folder_;
  std::optional<Scored> best_;
  /// Damaged files, those that something else put there, and a former best whose job died.
  std::vector<std::int64_t> others_;
};

}  // namespace lockstep::detail::inline checkpoint
