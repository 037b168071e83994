#include "device/memory.hpp"

namespace lockstep::detail::inline device {

Memory MemoryTracker::track(void* data, std::int64_t bytes, Space space, std::string_view purpose,
                            std::function<void(void*)> release) {
  add(std::string(purpose), space, bytes);
  return {static_cast<std::byte*>(data), [this, bytes, space, purpose = std::string(purpose),
                                          release = std::move(release)](std::byte* owned) {
            release(owned);
            add(purpose, space, -bytes);
          }};
}

std::vector<MemoryUse> MemoryTracker::uses() const {
  const std::scoped_lock lock(mutex_);
  std::vector<MemoryUse> result;
  for (const auto& [purpose, use] : uses_) {
    if (use.device_bytes + use.host_bytes > 0) result.push_back(use);
  }
  return result;
}

void MemoryTracker::add(const std::string& purpose, Space space, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  MemoryUse& use = uses_[purpose];
  use.purpose = purpose;
  (space == Space::device ? use.device_bytes : use.host_bytes) += bytes;
}

}  // namespace lockstep::detail::inline device
