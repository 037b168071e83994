#pragma once

#include "checkpoint/save/staging.hpp"

namespace lockstep::detail::inline checkpoint {

/// The GPU memory that holds a snapshot until the writer thread has drained it. A copy within the
/// GPU is some thirty times as fast as one to the host, so the caller's stream loses almost
/// nothing. It is never given back, since freeing GPU memory waits for the whole GPU.
class GpuStaging {
 public:
  GpuStaging(Device& device, std::int64_t cap) : device_(device), cap_(cap) {}

  /// Moves as many of the items in device memory as will fit out of `items`, and returns them.
  [[nodiscard]] std::vector<WriteItem> take_fitting(std::vector<WriteItem>& items);
  /// Copies those, each in the order of its stream, and hands them to `write` a few at a time. The
  /// last snapshot must have been written.
  void snapshot(std::vector<WriteItem> taken, const Staging::Write& write);

 private:
  /// Allocates at most a quarter of the free memory. Once that has succeeded, the size is fixed.
  void reserve(std::int64_t wanted);
  /// Copies items of one stream to `to`, and points them there. Returns the end of the copies.
  std::shared_ptr<Event> copy(std::span<WriteItem> items, std::byte*& to);
  /// On the writer thread. Starts the copy of a batch to the host.
  StagedBatch drain(const std::vector<WriteItem>& items);

  Device& device_;
  const std::int64_t cap_;
  DeviceArray<std::byte> memory_;
  // Only the writer thread uses these.
  Memory pinned_;
  OwnedStream stream_;
};

}  // namespace lockstep::detail::inline checkpoint
