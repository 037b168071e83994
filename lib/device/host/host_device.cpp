#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "device/device.hpp"
#include "device/host/copy_past_cache.hpp"
#include "device/host/host_launcher.hpp"
#include "device/host/host_memory.hpp"

namespace lockstep::detail::inline device {
namespace {

constexpr std::int64_t allocation_alignment = 256;
/// A process may have only about 65,000 mappings, so smaller allocations come from the heap.
constexpr std::int64_t least_mapped_bytes = std::int64_t{128} << 10;
/// Reading the job's limit opens a dozen files, so small allocations skip it.
constexpr std::int64_t least_checked_bytes = std::int64_t{1} << 20;
/// What a thread takes of a copy at a time.
constexpr std::int64_t copy_chunk_bytes = std::int64_t{256} << 10;
/// Shorter rows have too few whole cache lines to gain from being written past the cache.
constexpr std::int64_t least_bytes_past_cache = 256;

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

  std::int64_t free_bytes() override { return host_memory_.free_bytes(); }

  Memory allocate(std::int64_t bytes, std::string_view purpose) override {
    if (const auto limit = limit_for(bytes)) warn_unless_it_fits(*limit, bytes, purpose);
    return obtain(bytes, purpose);
  }
  // The caller is about to fill all of it, and past the job's limit that would be fatal.
  Memory allocate_pinned(std::int64_t bytes, std::string_view purpose) override {
    const auto limit = limit_for(bytes);
    if (limit && bytes > limit->free_bytes) refuse(bytes, purpose);
    return obtain(bytes, purpose);
  }
  Memory upload(const void* data, std::int64_t bytes, std::string_view purpose) override {
    Memory memory = allocate(bytes, purpose);
    copy(memory.get(), data, bytes, nullptr);
    return memory;
  }

  void copy(void* to, const void* from, std::int64_t bytes, Stream /*stream*/) override {
    if (bytes <= 0 || to == from) return;
    kernels_.for_jobs(bytes, copy_chunk_bytes, [&](std::int64_t first, std::int64_t end) {
      std::memcpy(advance(to, first), advance(from, first), end - first);
    });
  }
  void copy_rows(const RowCopy& rows, Stream stream) override {
    if (rows.rows == 1 && rows.row_bytes > copy_chunk_bytes) return copy_long_row(rows, stream);
    const bool past_cache = !rows.read_soon && rows.row_bytes >= least_bytes_past_cache;
    const std::int64_t chunk = divide_up(copy_chunk_bytes, rows.row_bytes);
    kernels_.for_jobs(rows.rows, chunk, [&](std::int64_t first, std::int64_t end) {
      if (past_cache) return copy_rows_past_cache(rows, first, end);
      for (std::int64_t row = first; row < end; ++row) {
        std::memcpy(advance(rows.to, row * rows.to_pitch),
                    advance(rows.from, row * rows.from_pitch), rows.row_bytes);
      }
    });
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

  Launcher& kernels() override { return kernels_; }
  void use_threads(int threads, const cpu_set_t& cores) override {
    kernels_.threads().start(threads, cores);
  }

 private:
  /// Cuts a single row into shorter ones, which the threads can share.
  void copy_long_row(const RowCopy& row, Stream stream) {
    constexpr std::int64_t length = copy_chunk_bytes;
    const std::int64_t count = row.row_bytes / length, done = count * length;
    copy_rows({row.to, length, row.from, length, length, count, row.read_soon}, stream);
    copy(advance(row.to, done), advance(row.from, done), row.row_bytes - done, stream);
  }

  [[nodiscard]] std::optional<MemoryLimit> limit_for(std::int64_t bytes) const {
    return bytes < least_checked_bytes ? std::nullopt : host_memory_.job_limit();
  }

  /// A page counts against the limit only once it is touched. A table of which few rows are used,
  /// or the gradient of a frozen tensor, may rightly be larger than the job, so this is no error.
  void warn_unless_it_fits(const MemoryLimit& limit, std::int64_t bytes, std::string_view purpose) {
    std::int64_t total = bytes;
    for (const MemoryUse& use : tracker().uses()) total += use.host_bytes;
    if ((bytes <= limit.free_bytes && total <= limit.bytes) || warned_.exchange(true)) return;
    warn(fmt::format(
        "with {} for {}, this rank holds {} of host memory, but the job's memory limit is {} and "
        "has {} left. The kernel will kill the job if all of it is used. Ask for more memory, as "
        "with sbatch --mem.",
        describe_bytes(bytes), purpose, describe_bytes(total), describe_bytes(limit.bytes),
        describe_bytes(limit.free_bytes)));
  }

  [[noreturn]] void refuse(std::int64_t bytes, std::string_view purpose) {
    const std::optional<MemoryLimit> limit = host_memory_.job_limit();
    fail(ErrorCode::out_of_memory, "cannot allocate {} of host memory for {}: {} is available{}",
         describe_bytes(bytes), purpose, describe_bytes(free_bytes()),
         limit ? ", and the job's memory limit is " + describe_bytes(limit->bytes) : "");
  }

  Memory obtain(std::int64_t bytes, std::string_view purpose) {
    if (bytes == 0) return {};
    if (bytes > 0 && bytes < least_mapped_bytes) {
      void* data = nullptr;
      if (posix_memalign(&data, allocation_alignment, bytes) != 0) refuse(bytes, purpose);
      return tracker().track(std::memset(data, 0, bytes), bytes, Space::host, purpose, std::free);
    }
    // Fresh pages are zero, and cost nothing until they are touched.
    void* const data =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) refuse(bytes, purpose);
    madvise(data, bytes, MADV_HUGEPAGE);
    return tracker().track(data, bytes, Space::host, purpose,
                           [bytes](void* owned) { munmap(owned, bytes); });
  }

  HostLauncher kernels_;
  HostMemory host_memory_;
  std::atomic<bool> warned_ = false;
};

}  // namespace

std::unique_ptr<Device> open_host() { return std::make_unique<HostDevice>(); }

}  // namespace lockstep::detail::inline device
