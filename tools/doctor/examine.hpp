#pragma once

#include <lockstep/team.hpp>

#include "survey.hpp"

namespace lockstep::tools {

/// The size of the test collective, a sum of f32 in the memory of the team's device.
inline constexpr std::int64_t test_elements = 1 << 20;

/// Collective. Looks at this rank's place, and runs the test collective.
RankSurvey examine(Team& team);

}  // namespace lockstep::tools
