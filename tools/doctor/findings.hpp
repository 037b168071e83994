#pragma once

#include "survey.hpp"

namespace lockstep::tools {

/// Something about a job that costs speed, or is not what its author meant.
struct Finding {
  std::string kind;  ///< A stable name for scripts, such as "shared_gpu".
  std::string problem;
  std::string remedy;
};

/// At most one finding of each kind, however many hosts have it.
std::vector<Finding> diagnose(const JobSurvey& job);

/// The finding for a job of one rank whose launch asked for more.
Finding lone_rank(const Launch& launch);

}  // namespace lockstep::tools
