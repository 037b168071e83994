#pragma once

#include <functional>

#include "device/kernel.hpp"

namespace lockstep::detail::inline model {

/// Hashes one chunk of memory a job. Any one changed word changes the hash.
struct Fingerprint {
  struct Chunk {
    const void* data;
    std::int64_t words;
    bool short_words;  ///< Of 16 bits, not 32.
  };
  const Chunk* chunks;
  std::uint64_t* hashes;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Chunk chunk = chunks[job];
    const auto hash_of = [&](const auto* words) {
      return threads.reduce(chunk.words, std::uint64_t{0}, std::plus<>(), [&](std::int64_t i) {
        return scramble(static_cast<std::uint64_t>(i) << 32 | words[i]);
      });
    };
    const std::uint64_t hash = chunk.short_words ? hash_of(as_const<std::uint16_t>(chunk.data))
                                                 : hash_of(as_const<std::uint32_t>(chunk.data));
    if (threads.leads()) hashes[job] = hash;
  }

 private:
  /// A bijection that is not linear, so that changes in two words do not cancel.
  LOCKSTEP_HOST_DEVICE static std::uint64_t scramble(std::uint64_t value) {
    constexpr std::uint64_t golden_ratio = 0x9e37'79b9'7f4a'7c15;
    value *= golden_ratio;
    return (value ^ (value >> 32)) * golden_ratio;
  }
};
LOCKSTEP_KERNEL(Fingerprint);

}  // namespace lockstep::detail::inline model
