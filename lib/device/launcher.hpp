#pragma once

#include <span>

#include "device/array_kernels.hpp"
#include "device/host/thread_pool.hpp"
#include "device/key_groups.hpp"
#ifndef __CUDACC__
#include "device/host/thread_group.hpp"
#endif

namespace lockstep::detail::inline device {

template <class K>
// NOLINTNEXTLINE(readability-redundant-declaration): nvcc does not see the definition.
void run_on_host(const void* kernel, std::int64_t first, std::int64_t end);

/// Runs any kernel on one kind of device. Everything is ordered on the given stream; nothing
/// allocates, or waits for the device.
class Launcher {
 public:
  virtual ~Launcher() = default;

  /// Runs jobs 0 to `jobs` - 1, in any order.
  template <class K>
  void launch(const K& kernel, std::int64_t jobs, Stream stream) {
    static_assert(requires { declared_as_kernel(kernel); }, "K lacks its LOCKSTEP_KERNEL line");
    if (jobs > 0)
      run({&kernel, sizeof kernel, jobs, run_on_host<K>, gpu_entry<K>, spread_of<K>, chunk_of<K>},
          stream);
  }
  /// For host code that mixes kernels with other work: shares the jobs among the device's threads,
  /// if it has any, `chunk` at a time.
  virtual void for_jobs(std::int64_t jobs, std::int64_t /*chunk*/, const JobRange& action) {
    action(0, jobs);
  }

  /// The bytes that `group_by_key` needs for lists of up to `count` keys.
  [[nodiscard]] virtual std::int64_t grouping_workspace(std::int64_t count) = 0;
  /// Sorts a list by its keys, which have `bits` bits, keeping the order of equal ones; then finds
  /// the distinct keys. It may overwrite the unsorted list. On a GPU the first short list and the
  /// first long one load code, which waits for the device: rehearse both in set-up.
  virtual void group_by_key(const KeyGroups& list, std::int64_t count, int bits,
                            std::span<std::byte> workspace, Stream stream) = 0;

  /// Copies a few bytes from the host, which may reuse them at once, even in a captured graph.
  void write(void* to, const void* from, std::int64_t bytes, Stream stream);
  /// Makes any number of copies within the device, in far fewer launches than one each.
  void copy(std::span<const ArrayCopy> copies, Stream stream);
  /// Makes any number of additions, in order, on arrays of `count` elements.
  void add(std::span<const Addition> additions, std::int64_t count, DType type, Stream stream);

 protected:
  /// A launch, with the kernel's type erased.
  struct Launch {
    const void* kernel;
    std::size_t bytes;
    std::int64_t jobs;
    void (*on_host)(const void* kernel, std::int64_t first, std::int64_t end);
    const void* on_gpu;
    int spread;
    int chunk;
  };
  virtual void run(const Launch& launch, Stream stream) = 0;
};

}  // namespace lockstep::detail::inline device
