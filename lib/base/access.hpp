// The way from a public handle, or public options, to what the library keeps behind them.
#pragma once

#include <lockstep/types.hpp>

#include <algorithm>
#include <cstring>

#include "base/error.hpp"

namespace lockstep::detail {

struct Access {
  template <class Handle>
  static const auto& state(const Handle& handle) {
    if (!handle.state_) fail(ErrorCode::invalid_state, "this object has been moved from");
    return handle.state_;
  }

  /// The state of a `Trackable` whose concrete class keeps a `State`.
  template <class State>
  static State& state_as(const Trackable& handle) {
    return static_cast<State&>(*state(handle));
  }
};

/// The caller's options, with defaults for fields newer than the caller's headers.
/// A new field must therefore start at or past the old `sizeof`, never in its tail padding.
template <class Options>
Options unpack(Sized<Options> given) {
  static_assert(std::is_trivially_copyable_v<Options>);
  if (given.bytes > sizeof(Options)) {
    fail(ErrorCode::unsupported,
         "this program was compiled against a newer Lockstep than the library that it loaded");
  }
  Options options;
  std::memcpy(static_cast<void*>(&options), given.options, given.bytes);
  return options;
}

/// Refuses a value outside an enumeration that runs from 0 to `last`, as C callers can pass.
template <class Enum>
void require_known(Enum value, Enum last, std::string_view what) {
  require(static_cast<int>(value) >= 0 && value <= last, "{} is not a valid {}",
          static_cast<int>(value), what);
}

}  // namespace lockstep::detail
