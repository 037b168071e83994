#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "device/device.hpp"

namespace lockstep::detail {
namespace {

class HostEvent final : public Event {
 public:
  explicit HostEvent(bool timed) : timed_(timed) {}

  void record(Stream /*stream*/) override {
    if (timed_) time_ = now();
  }
  bool done() override { return true; }
  void hold(Stream /*stream*/) override {}
  void hold_replays(Stream /*stream*/) override {}
  double seconds_since(Event& earlier) override {
    return time_ - static_cast<HostEvent&>(earlier).time_;
  }

 private:
  bool timed_;
  double time_ = 0;
};

class HostDevice final : public Device {
 public:
  [[nodiscard]] int gpu() const override { return -1; }
  int gpu_of(const void* /*data*/) override { return -1; }

  std::int64_t free_bytes() override {
    // Unlike the count of free pages, this includes the file cache, which the kernel gives up.
    std::ifstream meminfo("/proc/meminfo");
    for (std::string word; meminfo >> word;) {
      std::int64_t kibibytes = 0;
      if (word == "MemAvailable:" && meminfo >> kibibytes) return kibibytes * 1024;
    }
    return std::int64_t{sysconf(_SC_AVPHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  }

  // Fresh pages are zero, and cost nothing until they are touched.
  Memory allocate(std::int64_t bytes, std::string_view purpose) override {
    if (bytes == 0) return {};
    void* const data =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      fail(ErrorCode::out_of_memory, "cannot allocate {} of host memory for {}: {} is available",
           describe_bytes(bytes), purpose, describe_bytes(free_bytes()));
    }
    madvise(data, bytes, MADV_HUGEPAGE);
    return book().enter(data, bytes, Space::host, purpose,
                        [bytes](void* owned) { munmap(owned, bytes); });
  }
  Memory allocate_pinned(std::int64_t bytes, std::string_view purpose) override {
    return allocate(bytes, purpose);
  }
  Memory upload(const void* data, std::int64_t bytes, std::string_view purpose) override {
    Memory memory = allocate(bytes, purpose);
    copy(memory.get(), data, bytes, nullptr);
    return memory;
  }

  void copy(void* to, const void* from, std::int64_t bytes, Stream /*stream*/) override {
    if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
  }
  void copy_out(void* to, const void* from, std::int64_t bytes, Stream stream, void (*done)(void*),
                void* argument) override {
    copy(to, from, bytes, stream);
    done(argument);
  }
  void zero(void* data, std::int64_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memset(data, 0, bytes);
  }

  std::unique_ptr<Event> make_event(bool timed) override {
    return std::make_unique<HostEvent>(timed);
  }
  OwnedStream make_stream() override { return {}; }
  bool capturing(Stream /*stream*/) override { return false; }

  Kernels& kernels() override { return host_kernels(); }
};

}  // namespace

std::unique_ptr<Device> open_host() { return std::make_unique<HostDevice>(); }

}  // namespace lockstep::detail
