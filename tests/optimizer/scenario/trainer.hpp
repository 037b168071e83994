// A scenario run through the library.
#pragma once

#include "optimizer/scenario/scenario.hpp"
#include "support/checks.hpp"
#include "support/tensors.hpp"

namespace lockstep::test {

/// Seeds for a property test, other ones on each number of ranks. Sanitized builds, and ranks
/// that take turns on a GPU, get a fifth of `count`. TEST_ROUNDS multiplies it, for a longer
/// search.
std::vector<std::uint64_t> seeds(int count);

/// Collective. The whole run.
Outcome train(Team& team, const Scenario& scenario);

/// Collective. Resumes from the folder if it has a checkpoint, runs until `steps`, and saves.
Outcome run_leg(Team& team, const Scenario& scenario, const std::string& folder, int steps);

/// Collective. Whether every rank has the same bits, and rank 0 has what the reference has.
Verdict is_correct(Team& team, const Scenario& scenario, const Outcome& outcome);

inline Verdict trains_correctly(Team& team, const Scenario& scenario) {
  return is_correct(team, scenario, train(team, scenario));
}

}  // namespace lockstep::test
