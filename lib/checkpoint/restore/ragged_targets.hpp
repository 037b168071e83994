#pragma once

#include <list>

#include "checkpoint/restore/loader.hpp"

namespace lockstep::detail::inline checkpoint {

/// The number of rows that each rank saved in the array `rows`. Empty if the file does not say, as
/// for an array that was not tracked as rows then.
std::vector<std::int64_t> read_row_counts(const Source& source, const ArrayInfo& rows,
                                          const std::string& name, Dealing dealing);

/// Gives the ragged arrays of a restore their destinations, whose sizes depend on the file.
class RaggedTargets {
 public:
  /// Makes room for this rank's rows, and points the items of ragged arrays at them. The arrays
  /// keep their contents and their sizes, since the file may yet prove damaged.
  RaggedTargets(TeamState& team, const Source& source, std::vector<ReadItem>& items);

  /// Gives the arrays their new sizes, just before they are overwritten.
  void resize() const;
  /// Warns of state that belongs to single ranks, if another number of ranks has saved it.
  void warn_of_other_ranks() const;

 private:
  struct Target {
    TrackedArray array;
    std::optional<std::int64_t> elements = {};  ///< Empty if the array stays as it is.
    std::int64_t saved_ranks = 0;
  };

  [[nodiscard]] Target make_target(const Source& source, const ReadItem& item) const;

  TeamState& team_;
  std::list<Target> targets_;
};

}  // namespace lockstep::detail::inline checkpoint
