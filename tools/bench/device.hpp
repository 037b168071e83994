// What the benchmarks need of a device, without the library: they measure it from outside.
#pragma once

#include <lockstep/types.hpp>

#include <functional>
#include <memory>

namespace lockstep::bench {

using Work = std::function<void()>;

/// The host, or the current GPU with a stream of its own, on which all work is ordered.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual Stream stream() const = 0;
  /// Zeroed memory, with its pages in place.
  virtual std::shared_ptr<void> allocate(std::int64_t bytes) = 0;
  /// Either side may be host memory.
  virtual void copy(void* to, const void* from, std::int64_t bytes) = 0;
  virtual void add(float* to, const float* from, std::int64_t count) = 0;
  /// Adds bf16 numbers to `to`, and zeroes them, in one pass. Both arrays start an allocation.
  virtual void accumulate(float* to, std::uint16_t* from, std::int64_t count) = 0;
  virtual void wait() = 0;
  /// Milliseconds from the end of the work queued before until `work` has returned and finished.
  virtual double time(const Work& work) = 0;
  /// Records `work` as a CUDA graph, and returns its launch. The host just returns `work`.
  virtual Work capture(const Work& work) = 0;
  /// This process's private memory, or all that is in use on the GPU. Any thread may ask.
  [[nodiscard]] virtual std::int64_t used_bytes() const = 0;

  template <class T>
  std::shared_ptr<T> array(std::int64_t count) {
    return std::static_pointer_cast<T>(allocate(count * std::int64_t{sizeof(T)}));
  }
  template <class T>
  T read(const T* element) {
    T value{};
    copy(&value, element, sizeof(T));
    wait();
    return value;
  }
};

std::unique_ptr<Device> make_host_device();
std::unique_ptr<Device> make_cuda_device(int gpu);

}  // namespace lockstep::bench
