#pragma once

#include "checkpoint/best_folder.hpp"
#include "checkpoint/finite_history.hpp"

namespace lockstep::detail::inline checkpoint {

/// Decides which checkpoints stay in a folder, and removes the others. Rank 0 has the only one.
/// The constructor and `label` call HDF5. The rest is for the writer thread.
class Retention {
 public:
  /// The newest `keep` stay, or all if it is 0. So do the permanent ones, and the last one from
  /// before a divergence. A save is permanent if it is the first to reach a multiple of
  /// `keep_every`.
  Retention(const std::string& folder, std::int64_t keep, std::int64_t keep_every);

  /// At the start of a save. What its file is to say about itself.
  [[nodiscard]] Labels label(std::int64_t step, std::optional<double> score);

  /// Before a commit. Throws if it would replace a finite checkpoint with one that is not.
  void require_replaceable(std::int64_t step, const NonFinite& arrays);
  /// Just before a commit, so that the best is at least as good as every committed file, whenever
  /// the job dies. `path` is the complete and synced file. It only warns of a failure.
  void keep_if_best(const std::string& path, std::int64_t step, const Labels& labels);
  /// After a commit. It only warns of a failure.
  void prune(std::int64_t step, const Labels& labels, const NonFinite& arrays) noexcept;
  /// Gives back the space of the pruned files, which can take seconds and so is not part of
  /// `prune`.
  void release_pruned() { pruned_.clear(); }

 private:
  [[nodiscard]] bool is_permanent(std::int64_t step) const;
  void warn_of_divergence(std::int64_t step, const NonFinite& arrays,
                          const std::set<std::int64_t>& good);
  void remove(std::int64_t step);

  const std::string folder_;
  const std::int64_t keep_;
  const std::int64_t keep_every_;
  std::set<std::int64_t> permanent_;
  std::optional<BestFolder> best_;  ///< Empty as long as it could not be read.
  bool warned_of_score_ = false;
  FiniteHistory history_;
  std::optional<std::set<std::int64_t>> warned_with_;  ///< The good steps, at the last warning.
  std::vector<File> pruned_;
};

}  // namespace lockstep::detail::inline checkpoint
