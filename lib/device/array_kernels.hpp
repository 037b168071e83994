// Kernels on plain arrays.
#pragma once

#include <array>

#include "device/kernel.hpp"

namespace lockstep::detail::inline device {

/// Writes bytes that travel in the launch itself, so the host keeps no buffer for them. One job.
struct Write {
  static constexpr std::int64_t capacity = 1024;
  void* to;
  std::int64_t count;
  std::array<std::byte, capacity> bytes;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t /*job*/) const {
    threads.each(count, [&](std::int64_t i) { as<std::byte>(to)[i] = bytes[i]; });
  }
};
LOCKSTEP_KERNEL(Write);

/// Multiplies an array as it copies it from `type` to the wide type, or back. May work in place.
struct Convert {
  static constexpr int spread = 8;
  enum Direction { to_wide, from_wide };
  void* to;
  const void* from;
  std::int64_t count;
  DType type;
  Direction direction;
  double factor = 1;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    with_float_type(type, [&]<class T>() {
      direction == to_wide ? convert<Wide<T>, T>(threads, job) : convert<T, Wide<T>>(threads, job);
    });
  }

 private:
  template <class To, class From>
  LOCKSTEP_HOST_DEVICE void convert(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count);
    threads.map(
        part.count,
        [scale = factor](To& out, const From& in) { out = To(Wide<To>(widen(in) * scale)); },
        as<To>(to) + part.first, as_const<From>(from) + part.first);
  }
};
LOCKSTEP_KERNEL(Convert);

/// One step in a sum of arrays.
struct Addition {
  enum Kind {
    add,   ///< into += from
    take,  ///< into += from, from = 0
    move,  ///< into = from, from = 0
  };
  void* into;
  void* from;
  Kind kind = add;
};

/// Makes several additions to each stretch in turn, while it is in cache.
struct Add {
  static constexpr int spread = 8;
  static constexpr int capacity = 64;
  std::int64_t count;
  DType type;
  int length;
  std::array<Addition, capacity> additions;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count);
    with_wide_type(type, [&]<class T>() {
      for (int i = 0; i < length; ++i) {
        T* const into = as<T>(additions[i].into) + part.first;
        T* const from = as<T>(additions[i].from) + part.first;
        if (additions[i].kind == Addition::add) {
          threads.map(part.count, [](T& a, const T& b) { a += b; }, into, as_const<T>(from));
        } else if (additions[i].kind == Addition::take) {
          threads.map(part.count, [](T& a, T& b) { a += b, b = 0; }, into, from);
        } else {
          threads.map(part.count, [](T& a, T& b) { a = b, b = 0; }, into, from);
        }
      }
    });
  }
};
LOCKSTEP_KERNEL(Add);

}  // namespace lockstep::detail::inline device
