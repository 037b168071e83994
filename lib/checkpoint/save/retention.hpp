#pragma once

#include "checkpoint/finite_history.hpp"

namespace lockstep::detail::inline checkpoint {

/// Decides which checkpoints stay in a folder, and removes the others. Rank 0 has the only one, and
/// after making it uses it on the writer thread.
class Retention {
 public:
  /// The newest `keep` stay, or all if it is 0. So does the last one from before a divergence.
  Retention(const std::string& folder, std::int64_t keep);

  /// Before a commit. Throws if it would replace a finite checkpoint with one that is not.
  void require_replaceable(std::int64_t step, const NonFinite& arrays);
  /// After a commit. It only warns of a failure.
  void prune(std::int64_t step, const NonFinite& arrays) noexcept;
  /// Gives back the space of the pruned files, which can take seconds and so is not part of
  /// `prune`.
  void release_pruned() { pruned_.clear(); }

 private:
  void warn_of_divergence(std::int64_t step, const NonFinite& arrays,
                          const std::set<std::int64_t>& good);
  void remove(std::int64_t step);

  const std::string folder_;
  const std::int64_t keep_;
  FiniteHistory history_;
  std::optional<std::set<std::int64_t>> warned_with_;  ///< The good steps, at the last warning.
  std::vector<File> pruned_;
};

}  // namespace lockstep::detail::inline checkpoint
