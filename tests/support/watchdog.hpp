#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>

namespace lockstep::test {

/// Ends the process with a message, unless it is set again or destroyed in time.
class Watchdog {
 public:
  void set(std::chrono::seconds allowed, std::string message) {
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::now() + allowed;
    message_ = std::move(message);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void watch(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      if (Clock::now() > deadline_) {
        std::fprintf(stderr, "%s\n", message_.c_str());
        // The launcher kills the others when one rank exits: let them name their cases first.
        std::this_thread::sleep_for(std::chrono::seconds(1));
        std::_Exit(EXIT_FAILURE);
      }
      stopped_.wait_for(lock, stop, std::chrono::milliseconds(500), [] { return false; });
    }
  }

  std::mutex mutex_;
  std::condition_variable_any stopped_;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::string message_;
  std::jthread thread_{[this](const std::stop_token& stop) { watch(stop); }};
};

}  // namespace lockstep::test
