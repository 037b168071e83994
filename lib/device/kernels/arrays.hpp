// Kernels on plain arrays.
#pragma once

#include <array>
#include <functional>

#include "device/kernels/kernel.hpp"

namespace lockstep::detail {

/// Writes bytes that travel in the launch itself, so the host keeps no buffer for them. One job.
struct Write {
  static constexpr std::int64_t capacity = 1024;
  void* to;
  std::int64_t count;
  std::array<std::byte, capacity> bytes;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t /*job*/) const {
    crew.each(count, [&](std::int64_t i) { as<std::byte>(to)[i] = bytes[i]; });
  }
};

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

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    with_float_type(type, [&]<class T>() {
      direction == to_wide ? convert<Wide<T>, T>(crew, job) : convert<T, Wide<T>>(crew, job);
    });
  }

 private:
  template <class To, class From>
  LOCKSTEP_HOST_DEVICE void convert(const auto& crew, std::int64_t job) const {
    const Stretch part(job, count);
    crew.map(
        part.count,
        [scale = factor](To& out, const From& in) { out = To(Wide<To>(widen(in) * scale)); },
        as<To>(to) + part.first, as_const<From>(from) + part.first);
  }
};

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

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Stretch part(job, count);
    with_wide_type(type, [&]<class T>() {
      for (int i = 0; i < length; ++i) {
        T* const into = as<T>(additions[i].into) + part.first;
        T* const from = as<T>(additions[i].from) + part.first;
        if (additions[i].kind == Addition::add) {
          crew.map(part.count, [](T& a, const T& b) { a += b; }, into, as_const<T>(from));
        } else if (additions[i].kind == Addition::take) {
          crew.map(part.count, [](T& a, T& b) { a += b, b = 0; }, into, from);
        } else {
          crew.map(part.count, [](T& a, T& b) { a = b, b = 0; }, into, from);
        }
      }
    });
  }
};

/// Hashes one chunk of memory a job. Any one changed word changes the hash.
struct Fingerprint {
  struct Chunk {
    const void* data;
    std::int64_t words;
    bool short_words;  ///< Of 16 bits, not 32.
  };
  const Chunk* chunks;
  std::uint64_t* hashes;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Chunk chunk = chunks[job];
    const auto hash_of = [&](const auto* words) {
      return crew.reduce(chunk.words, std::uint64_t{0}, std::plus<>(), [&](std::int64_t i) {
        return scramble(static_cast<std::uint64_t>(i) << 32 | words[i]);
      });
    };
    const std::uint64_t hash = chunk.short_words ? hash_of(as_const<std::uint16_t>(chunk.data))
                                                 : hash_of(as_const<std::uint32_t>(chunk.data));
    if (crew.leads()) hashes[job] = hash;
  }

 private:
  /// A bijection that is not linear, so that changes in two words do not cancel.
  LOCKSTEP_HOST_DEVICE static std::uint64_t scramble(std::uint64_t value) {
    constexpr std::uint64_t golden_ratio = 0x9e37'79b9'7f4a'7c15;
    value *= golden_ratio;
    return (value ^ (value >> 32)) * golden_ratio;
  }
};

}  // namespace lockstep::detail
