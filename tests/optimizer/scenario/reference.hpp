// The oracle: a scenario run by one process in plain fp64, from PyTorch's documented formulas.
#pragma once

#include "optimizer/scenario/scenario.hpp"
#include "support/checks.hpp"

namespace lockstep::test {

/// Values are not rounded to their types.
Outcome reference_outcome(const Scenario& scenario);

/// Whether an outcome is the reference's, within what the scenario's types and compression round.
Verdict matches_reference(const Scenario& scenario, const Outcome& outcome);

/// Whether two outcomes have the same bits, in their values and in the steps that both ran last.
Verdict identical(const Outcome& actual, const Outcome& expected);

}  // namespace lockstep::test
