// Memory, streams, events and kernels behind one interface. On the host everything is done by the
// time a call returns, and streams mean nothing.
#pragma once

#include <sched.h>

#include <lockstep/types.hpp>

#include <span>

#include "device/memory.hpp"

namespace lockstep::detail::inline device {

class Launcher;

/// A point in a stream's work.
class Event {
 public:
  virtual ~Event() = default;

  virtual void record(Stream stream) = 0;
  /// Whether the work before the last `record` is complete. Never blocks.
  [[nodiscard]] virtual bool done() = 0;
  /// Makes later work on `stream` wait for the last `record`.
  virtual void hold(Stream stream) = 0;
  /// The same on a stream that is being captured: each replay waits for the last `record` before
  /// it.
  virtual void hold_replays(Stream stream) = 0;
  /// Both events must be timed and done.
  [[nodiscard]] virtual double seconds_since(Event& earlier) = 0;

  /// Makes later work on `later` wait for all that `earlier` has been given so far.
  void order(Stream earlier, Stream later) {
    if (earlier == later) return;
    record(earlier);
    hold(later);
  }
};

using OwnedStream = std::unique_ptr<CUstream_st, std::function<void(Stream)>>;

/// Undoes `Device::enter` when it ends.
using DeviceScope = std::unique_ptr<void, void (*)(void*)>;

/// Rows of one length that start `pitch` bytes apart, as `cudaMemcpy2D` takes them.
struct RowCopy {
  void* to;
  std::int64_t to_pitch;
  const void* from;
  std::int64_t from_pitch;
  std::int64_t row_bytes;
  std::int64_t rows;
  /// Whether `to` is read again at once. If not, the host writes it past the cache, which is
  /// quicker.
  bool read_soon;
};

/// Every method works from any thread, opens no other context, leaves the thread's current device
/// as it was, and waits for no stream of the caller's.
class Device {
 public:
  virtual ~Device() = default;

  /// The CUDA device, or -1 for the host.
  [[nodiscard]] virtual int gpu() const = 0;
  [[nodiscard]] Space space() const { return gpu() < 0 ? Space::host : Space::device; }
  /// Makes this the thread's current device for a while, for calls into another CUDA library.
  [[nodiscard]] virtual DeviceScope enter() { return {nullptr, nullptr}; }
  [[nodiscard]] virtual std::int64_t free_bytes() = 0;
  /// The GPU that holds this memory, or -1 for host memory. Managed memory counts as this GPU's.
  [[nodiscard]] virtual int gpu_of(const void* data) = 0;
  /// Refuses, under the name `what`, memory on another GPU.
  [[nodiscard]] Space space_of(const void* data, std::string_view what);
  /// Refuses, under the name `what`, memory that is null or not this device's.
  void require_own(const void* data, std::string_view what);

  /// Zeroed memory on the device, aligned to 256 bytes.
  [[nodiscard]] virtual Memory allocate(std::int64_t bytes, std::string_view purpose) = 0;
  /// Host memory, not zeroed, that the device can address and copy to in the background.
  [[nodiscard]] virtual Memory allocate_pinned(std::int64_t bytes, std::string_view purpose) = 0;
  /// New device memory that already holds `bytes` from the host.
  [[nodiscard]] virtual Memory upload(const void* data, std::int64_t bytes,
                                      std::string_view purpose) = 0;
  [[nodiscard]] MemoryTracker& tracker() { return tracker_; }

  /// Between any two kinds of memory. With pageable memory on one side it may wait for `stream`;
  /// it is meant for pinned memory.
  virtual void copy(void* to, const void* from, std::int64_t bytes, Stream stream) = 0;
  /// The same for rows with gaps between them, which it leaves as they are.
  virtual void copy_rows(const RowCopy& rows, Stream stream) = 0;
  /// Copies to host memory or any GPU, on a stream of the GPU that holds `to` if one does, and then
  /// calls `done(argument)` on some thread. `done` must not call CUDA.
  virtual void copy_out(void* to, const void* from, std::int64_t bytes, Stream stream,
                        void (*done)(void*), void* argument) = 0;
  virtual void zero(void* data, std::int64_t bytes, Stream stream) = 0;

  [[nodiscard]] virtual std::unique_ptr<Event> make_event(bool timed) = 0;
  /// A high-priority stream that does not synchronise with the default stream.
  [[nodiscard]] virtual OwnedStream make_stream() = 0;
  /// Whether `stream` is being captured into a graph.
  [[nodiscard]] virtual bool capturing(Stream stream) = 0;
  /// A number that tells that capture from every other, or 0 if there is none.
  [[nodiscard]] virtual std::uint64_t capture_id(Stream /*stream*/) { return 0; }
  /// Opens and closes a range in the vendor's profiler.
  virtual void push_range(const char* /*name*/) {}
  virtual void pop_range() {}

  [[nodiscard]] virtual Launcher& kernels() = 0;
  /// Lets the host's kernels use that many threads, on those cores. A GPU needs none.
  virtual void use_threads(int /*threads*/, const cpu_set_t& /*cores*/) {}

 private:
  MemoryTracker tracker_;
};

/// A fixed-length array in a device's memory. The host must not dereference it.
template <class T>
class DeviceArray {
 public:
  DeviceArray() = default;
  /// Zeroed.
  DeviceArray(Device& device, std::int64_t size, std::string_view purpose)
      : memory_(device.allocate(size * std::int64_t{sizeof(T)}, purpose)), size_(size) {}
  DeviceArray(Device& device, const std::vector<T>& items, std::string_view purpose)
      : memory_(device.upload(items.data(), std::ssize(items) * std::int64_t{sizeof(T)}, purpose)),
        size_(std::ssize(items)) {}

  [[nodiscard]] T* data() const { return data_of<T>(memory_); }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::int64_t bytes() const { return size_ * std::int64_t{sizeof(T)}; }
  [[nodiscard]] std::span<T> span() const { return {data(), static_cast<std::size_t>(size_)}; }

 private:
  Memory memory_;
  std::int64_t size_ = 0;
};

std::unique_ptr<Device> open_host();

/// A launcher for host memory that uses the calling thread alone.
Launcher& host_kernels();

}  // namespace lockstep::detail::inline device
