#pragma once

#include <functional>
#include <string>

namespace lockstep::test {

/// What this process writes to standard error, from any thread, while `action` runs.
std::string standard_error_of(const std::function<void()>& action);

}  // namespace lockstep::test
