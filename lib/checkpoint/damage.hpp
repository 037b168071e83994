#pragma once

#include <string>

#include "base/error.hpp"

namespace lockstep::detail {

/// Only for what is proven of the file's contents: `restore` sets such a file aside.
[[noreturn]] inline void fail_damaged(const std::string& path, std::string_view proof) {
  fail(ErrorCode::corrupt, "\"{}\" is damaged: {}", path, proof);
}

/// Runs `action`, whose errors do not say which file they concern, and names `path` in them.
template <class Action>
void concerning(const std::string& path, Action&& action) {
  try {
    std::forward<Action>(action)();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::corrupt) fail_damaged(path, error.message());
    fail(error.code(), "\"{}\": {}", path, error.message());
  }
}

}  // namespace lockstep::detail
