#include "base/teardown.hpp"

#include <atomic>
#include <cstdlib>
#include <mutex>

namespace lockstep::detail::inline base {
namespace {

std::atomic<bool> teardown_failed = false;
std::atomic<bool> exiting_with_failure = false;
thread_local std::optional<Error> first_teardown_error;

// This runs inside `exit`. Calling `exit` again changes the status, and unlike `_exit` it lets
// glibc run the remaining handlers, which flush the host's files.
void correct_exit_status(int status, void* /*argument*/) {
  if (status != 0 || !teardown_failed) return;
  warn("the process exits with status 1, because of the error above");
  std::exit(1);  // NOLINT(concurrency-mt-unsafe): the process is already exiting.
}

}  // namespace

void watch_exit_status() {
  static std::once_flag registered;
  std::call_once(registered, [] {
    on_exit([](int status, void* /*argument*/) { exiting_with_failure = status != 0; }, nullptr);
  });
}

bool is_exiting_with_failure() { return exiting_with_failure; }

void fail_teardown(const Error& error) noexcept {
  warn(error.message());
  if (!first_teardown_error) first_teardown_error = error;
  teardown_failed = true;
  static std::once_flag registered;
  std::call_once(registered, [] { on_exit(correct_exit_status, nullptr); });
}

std::optional<Error> take_teardown_error() { return std::exchange(first_teardown_error, {}); }

void forgive_teardown_errors() { teardown_failed = false; }

}  // namespace lockstep::detail::inline base
