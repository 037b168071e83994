#pragma once

#include <optional>

#include "team/team_state.hpp"

namespace lockstep::detail::inline data {

/// Puts the samples that all ranks offer in one call into a single sequence.
class SampleOrder {
 public:
  /// Collective. Orders them by their keys, or by rank if there are none. Throws on all ranks if
  /// two have the same key.
  void arrange(TeamState& team, std::int64_t count, const std::int64_t* keys);

  /// The place of each of this rank's samples.
  [[nodiscard]] const std::vector<std::int64_t>& places() const { return places_; }
  [[nodiscard]] std::int64_t total() const { return total_; }

 private:
  void sort_by_key(TeamState& team, const std::vector<std::int64_t>& keys);

  /// The keys that `places_` belong to. A solver usually offers the same cells each time.
  std::optional<std::vector<std::int64_t>> keys_;
  std::vector<std::int64_t> places_;
  std::int64_t total_ = 0;
};

}  // namespace lockstep::detail::inline data
