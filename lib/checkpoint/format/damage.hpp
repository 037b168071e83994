#pragma once

#include <string>

#include "base/error.hpp"

namespace lockstep::detail::inline checkpoint {

/// Call this only when the contents are proven bad, because `restore` then renames the file.
[[noreturn]] inline void fail_damaged(const std::string& path, std::string_view proof) {
  fail(ErrorCode::corrupt, "\"{}\" is damaged: {}", path, proof);
}

/// Runs `action`, and adds `path` to the message of any error that it throws.
template <class Action>
void naming_file(const std::string& path, Action&& action) {
  try {
    std::forward<Action>(action)();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::corrupt) fail_damaged(path, error.message());
    fail(error.code(), "\"{}\": {}", path, error.message());
  }
}

}  // namespace lockstep::detail::inline checkpoint
