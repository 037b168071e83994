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

struct ArrayCopy {
  void* to;
  const void* from;
  std::int64_t bytes;
};

/// Makes several copies in one launch. Each job is a block of one of them.
struct CopyArrays {
  static constexpr int spread = 4;
  static constexpr int capacity = 96;
  static constexpr std::int64_t bytes_a_job = block_elements * 4;
  std::array<ArrayCopy, capacity> copies;
  std::array<std::int64_t, capacity> end_jobs;  ///< For each copy, the job after its last.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    int index = 0;
    while (end_jobs[index] <= job) ++index;
    const ArrayCopy copy = copies[index];
    const Stretch part(job - (index == 0 ? 0 : end_jobs[index - 1]), copy.bytes, bytes_a_job);
    std::byte* const to = as<std::byte>(copy.to) + part.first;
    const std::byte* const from = as_const<std::byte>(copy.from) + part.first;
    const bool in_words =
        (reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) |
         static_cast<std::uintptr_t>(part.count)) %
            4 ==
        0;
    const auto assign = [](auto& out, const auto& in) { out = in; };
    if (in_words) {
      threads.map(part.count / 4, assign, write_only<std::uint32_t>(to),
                  as_const<std::uint32_t>(from));
    } else {
      threads.map(part.count, assign, write_only<std::byte>(to), from);
    }
  }
};
LOCKSTEP_KERNEL(CopyArrays);

/// Multiplies an array as it copies it from `type` to the wide type, or back. May work in place.
struct Convert {
  static constexpr int spread = 8, chunk = blocks_a_chunk;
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
    move,  ///< into = from, from = 0
  };
  void* into;
  void* from;
  Kind kind = add;
};

/// Makes several additions to each stretch in turn, while it is in cache.
struct Add {
  static constexpr int spread = 8, chunk = blocks_a_chunk;
  static constexpr int capacity = 64;
  std::int64_t count;
  DType type;
  int length;
  std::array<Addition, capacity> additions;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, count);
    with_float_type(type, [&]<class T>() {
      for (int i = 0; i < length; ++i) {
        T* const into = as<T>(additions[i].into) + part.first;
        T* const from = as<T>(additions[i].from) + part.first;
        if (additions[i].kind == Addition::add) {
          threads.map(
              part.count, [](T& a, const T& b) { a = T(widen(a) + widen(b)); }, into,
              as_const<T>(from));
        } else {
          consume(
              threads, part.count, [](const T& b, T& a) { a = b; }, from, true,
              write_only<T>(into));
        }
      }
    });
  }
};
LOCKSTEP_KERNEL(Add);

}  // namespace lockstep::detail::inline device
