#pragma once

#include "base/shape.hpp"
#include "device/memory.hpp"

namespace lockstep::detail::inline model {

/// Lays arrays out one after the other, and points at them once there is memory for all.
class Arena {
 public:
  /// Each array starts on a multiple of this.
  static constexpr std::int64_t alignment = 256;

  /// `pointer` must stay where it is until `place`. An empty array leaves it alone.
  void add(void*& pointer, std::int64_t bytes) {
    if (bytes == 0) return;
    const std::int64_t offset = round_up(bytes_, alignment);
    arrays_.emplace_back(&pointer, offset);
    bytes_ = offset + bytes;
  }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  void place(const Memory& memory) const {
    for (const auto& [pointer, offset] : arrays_) *pointer = memory.get() + offset;
  }

 private:
  std::vector<std::pair<void**, std::int64_t>> arrays_;
  std::int64_t bytes_ = 0;
};

}  // namespace lockstep::detail::inline model
