#pragma once

#include <lockstep/diagnostics.hpp>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

namespace lockstep::detail::inline device {

/// Owns an allocation of any kind. It must not outlive the device or transport that made it.
/// Freeing GPU or pinned memory waits for the whole GPU, so that happens only in teardown.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

template <class T>
T* data_of(const Memory& memory) {
  return static_cast<T*>(static_cast<void*>(memory.get()));
}

/// Managed memory counts as `device`, pinned memory as `host`.
enum class Space { host, device };

/// Keeps account of what a team holds, by purpose. Thread-safe.
class MemoryTracker {
 public:
  /// Takes ownership of `data`, and counts it until `release` has freed it.
  Memory track(void* data, std::int64_t bytes, Space space, std::string_view purpose,
               std::function<void(void*)> release);
  [[nodiscard]] std::vector<MemoryUse> uses() const;

 private:
  void add(const std::string& purpose, Space space, std::int64_t bytes);

  mutable std::mutex mutex_;
  std::map<std::string, MemoryUse> uses_;
};

}  // namespace lockstep::detail::inline device
