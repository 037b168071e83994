#pragma once

#include "control/monitor.hpp"
#include "device/device.hpp"

namespace lockstep::detail::inline team {

/// Orders the team's communication against the caller's streams. NCCL runs on a side stream of the
/// library's, so that it overlaps the caller's kernels. Other transports use the caller's stream.
class Streams {
 public:
  Streams(Device& device, Monitor& monitor, TransportKind transport);

  /// The stream on which to communicate for work ordered on `stream`.
  [[nodiscard]] Stream side(Stream stream) const { return side_ ? side_.get() : stream; }
  /// Makes the side stream wait for `stream`.
  void fork(Stream stream);
  /// Makes `stream` wait for the side stream, and starts the deadline.
  void join(Stream stream);
  /// Puts the work that is now on the side stream under the watchdog's deadline.
  void start_deadline();
  /// Waits under the deadline for the work now on `stream`. Not collective; any thread may call it.
  void wait_for(Stream stream);
  /// Copies between any two kinds of memory, and then waits likewise.
  void copy_and_wait(void* to, const void* from, std::int64_t bytes, Stream stream);
  /// Waits until all that this rank has started is done, and checked against the other ranks.
  /// If it returns, no update so far has used a partial sum.
  void drain();

 private:
  Device& device_;
  Monitor& monitor_;
  OwnedStream side_;
  std::unique_ptr<Event> ordering_;
};

}  // namespace lockstep::detail::inline team
