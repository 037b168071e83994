#pragma once

#include <algorithm>
#include <mutex>

#include "device/device.hpp"

namespace lockstep::detail::inline reduce {

/// The streams other than the replica's on which the current grain has written gradients. Only what
/// needs those gradients waits for them, so the caller's streams still run side by side.
/// Thread-safe.
class OtherStreams {
 public:
  explicit OtherStreams(Device& device) : device_(device) {}

  /// Covers the work now on `stream`.
  void note(Stream stream) {
    const std::scoped_lock lock(mutex_);
    const std::size_t index = std::ranges::find(streams_, stream) - streams_.begin();
    if (index == events_.size()) events_.push_back(device_.make_event(false));
    events_[index]->record(stream);
    if (index == streams_.size()) streams_.push_back(stream);
  }

  /// Makes `stream` wait for all the work noted.
  void hold(Stream stream) {
    const std::scoped_lock lock(mutex_);
    for (std::size_t i = 0; i < streams_.size(); ++i) events_[i]->hold(stream);
  }

  void forget() {
    const std::scoped_lock lock(mutex_);
    streams_.clear();
  }

 private:
  Device& device_;
  std::mutex mutex_;
  std::vector<Stream> streams_;
  std::vector<std::unique_ptr<Event>> events_;  ///< One for each stream, and spares.
};

}  // namespace lockstep::detail::inline reduce
