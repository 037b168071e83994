#pragma once

#include <functional>
#include <string_view>
#include <thread>

namespace lockstep::detail::inline base {

/// Starts one of the library's threads. It blocks the signals that others send, so that the host's
/// handlers run on the host's threads, and it has the default floating-point environment.
/// Throws an `Error` that names `purpose` if the thread cannot start. Only this rank throws, so
/// call it inside `Agreement::agree`.
std::thread start_thread(std::string_view purpose, std::function<void()> work);

}  // namespace lockstep::detail::inline base
