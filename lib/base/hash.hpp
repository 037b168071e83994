#pragma once

#include <xxhash.h>

#include <cstdint>
#include <string_view>

namespace lockstep::detail::inline base {

/// XXH3, 64 bits. Pass an earlier hash as `seed` to extend it.
inline std::uint64_t hash_bytes(const void* data, std::int64_t bytes, std::uint64_t seed = 0) {
  return XXH3_64bits_withSeed(data, static_cast<std::size_t>(bytes), seed);
}

inline std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0) {
  return hash_bytes(text.data(), static_cast<std::int64_t>(text.size()), seed);
}

}  // namespace lockstep::detail::inline base
