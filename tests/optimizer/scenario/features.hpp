#pragma once

#include <map>

#include "optimizer/scenario/scenario.hpp"

namespace lockstep::test {

/// One plain scenario for each feature, by name, so that a failure points at its cause.
std::map<std::string, Scenario> features();

}  // namespace lockstep::test
