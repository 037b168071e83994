// Errors that arise in destructors, which cannot throw them.
#pragma once

#include <optional>

#include "base/error.hpp"

namespace lockstep::detail::inline base {

/// Prints the error, and keeps it for `take_teardown_error`. If the process later exits with status
/// 0, it exits with 1 instead, so that a job that lost work never looks as if it had succeeded.
void fail_teardown(const Error& error) noexcept;

/// Runs the part of a destructor that can fail, and passes what it throws to `fail_teardown`.
template <class Action>
void tear_down(Action&& action) noexcept {
  try {
    std::forward<Action>(action)();
  } catch (...) {
    fail_teardown(current_error());
  }
}

/// The first such error on this thread since the last call. C's destroy functions return it.
std::optional<Error> take_teardown_error();

/// Leaves the exit status to the program again, as a test that provokes such errors needs.
void forgive_teardown_errors();

}  // namespace lockstep::detail::inline base
