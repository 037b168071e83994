#pragma once

#include <fmt/format.h>

#include <lockstep/error.hpp>

#include <exception>
#include <string_view>
#include <utility>

namespace lockstep::detail::inline base {

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

/// Refuses a caller's argument unless `condition` holds.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) fail(ErrorCode::invalid_argument, format, std::forward<Args>(args)...);
}

/// The exception being handled, whatever its type, as an `Error`.
Error current_error();

/// An error as bytes for another rank, and back. This is the only form in which errors travel.
std::string encode_error(const Error& error);
Error decode_error(std::string_view bytes);

/// Writes one line to standard error, in one piece so that ranks do not interleave.
void warn(std::string_view message) noexcept;

/// Runs `action` where nothing may be thrown, as in a destructor; a failure becomes a warning.
template <class Action>
void warn_on_error(Action&& action) noexcept {
  try {
    std::forward<Action>(action)();
  } catch (...) {
    warn(current_error().message());
  }
}

/// From this call on, `is_exiting_with_failure` can tell.
void watch_exit_status();
/// Whether static objects are being destroyed by an `exit` with a status other than 0.
bool is_exiting_with_failure();

/// Tells a destructor whether a failure is what ends its object's life: an exception, or `exit(1)`.
/// The other ranks cannot then be expected to come.
class UnwindDetector {
 public:
  [[nodiscard]] bool unwinding() const {
    return std::uncaught_exceptions() > at_birth_ || is_exiting_with_failure();
  }

 private:
  int at_birth_ = std::uncaught_exceptions();
};

}  // namespace lockstep::detail::inline base
