#pragma once

#include <map>
#include <optional>
#include <set>

#include "checkpoint/format/metadata.hpp"

namespace lockstep::detail::inline checkpoint {

/// The paths of a checkpoint's arrays that hold a NaN or an infinity.
using NonFinite = std::set<std::string>;

/// Finds the checkpoints in a folder from before a run diverged.
///
/// A healthy run may always have some infinities, as in an attention mask or a best loss so far. So
/// a checkpoint counts as better than another if fewer of its arrays are not finite. Files record
/// nothing about this: those that this job did not write are read, if the question ever arises.
class FiniteHistory {
 public:
  /// Reads the metadata of the `most` newest checkpoints. Nothing else here calls HDF5.
  FiniteHistory(std::string folder, std::int64_t most);

  void record(std::int64_t step, NonFinite arrays) {
    entries_[step] = {.arrays = std::move(arrays)};
  }
  void forget(std::int64_t step) { entries_.erase(step); }

  /// Whether the folder's checkpoint of `step` is better than one with `arrays`.
  bool is_better(std::int64_t step, const NonFinite& arrays);
  /// Of the checkpoints that are better than one with `arrays`: the newest of those with the fewest
  /// such parameters, and the newest of those with the fewest such arrays of any kind.
  std::set<std::int64_t> last_good(const NonFinite& arrays);

 private:
  struct Entry {
    std::optional<Metadata> metadata = {};  ///< Until `arrays` is known.
    std::optional<NonFinite> arrays = {};
  };

  /// Null if the checkpoint is unknown, damaged, or not finite in any of `suspects` either.
  const NonFinite* examine(std::int64_t step, const NonFinite& suspects);

  std::string folder_;
  std::map<std::int64_t, Entry> entries_;
};

/// Whether the arrays mean trouble even if no earlier checkpoint is better.
bool includes_trained_state(const NonFinite& arrays);
/// Such as "/parameters/w and 2 other arrays".
std::string describe_arrays(const NonFinite& arrays);

}  // namespace lockstep::detail::inline checkpoint
