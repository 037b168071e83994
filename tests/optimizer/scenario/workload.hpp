// The data of a scenario: pure functions of its seed, the step and the grain.
#pragma once

#include <optional>

#include "optimizer/scenario/scenario.hpp"

namespace lockstep::test {

/// The most rows that one grain gives a table.
inline constexpr int rows_per_grain = 6;

/// What one grain adds to one tensor, exact in its gradient type.
struct Contribution {
  Numbers rows;  ///< For a table; they may repeat.
  Numbers values;
};

Numbers initial_values(const Scenario& scenario, TensorId id);

int grain_count(const Scenario& scenario, int step);
double grain_weight(const Scenario& scenario, int step, int grain);
double grain_loss(const Scenario& scenario, int step, int grain);
/// Nothing if the tensor is frozen, or unused by this grain.
std::optional<Contribution> contribution(const Scenario& scenario, int step, int grain,
                                         TensorId id);

/// Cuts a step's grains into one run a rank, at random: rank `r` has `[cuts[r], cuts[r + 1])`.
std::vector<int> deal_grains(const Scenario& scenario, int step, int ranks);

}  // namespace lockstep::test
