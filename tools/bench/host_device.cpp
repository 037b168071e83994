#include <unistd.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <fstream>
#include <new>

#include "device.hpp"

namespace lockstep::bench {
namespace {

class HostDevice final : public Device {
 public:
  [[nodiscard]] Stream stream() const override { return nullptr; }

  std::shared_ptr<void> allocate(std::int64_t bytes) override {
    static constexpr std::align_val_t cache_line{64};
    void* memory = std::memset(::operator new(bytes, cache_line), 0, bytes);
    return {memory, [](void* owned) { ::operator delete(owned, cache_line); }};
  }

  void copy(void* to, const void* from, std::int64_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  void add(float* to, const float* from, std::int64_t count) override {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) to[i] += from[i];
  }

  void accumulate(float* to, std::uint16_t* from, std::int64_t count) override {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) {
      to[i] += std::bit_cast<float>(std::uint32_t{from[i]} << 16);
      from[i] = 0;
    }
  }

  void wait() override {}

  double time(const Work& work) override {
    using Clock = std::chrono::steady_clock;
    const auto start = Clock::now();
    work();
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  }

  Work capture(const Work& work) override { return work; }

  [[nodiscard]] std::int64_t used_bytes() const override {
    std::int64_t mapped = 0, resident = 0, shared = 0;
    std::ifstream("/proc/self/statm") >> mapped >> resident >> shared;
    return (resident - shared) * sysconf(_SC_PAGESIZE);
  }
};

}  // namespace

std::unique_ptr<Device> make_host_device() { return std::make_unique<HostDevice>(); }

}  // namespace lockstep::bench
