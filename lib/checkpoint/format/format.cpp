#include "checkpoint/format/format.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "base/hash.hpp"

// The same hash in the widest vectors that the CPU has. Only some builds of xxHash provide it.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] XXH64_hash_t XXH3_64bits_dispatch(const void* data, std::size_t bytes);

namespace lockstep {

static_assert(std::endian::native == std::endian::little,
              "arrays go to the file as they are in memory, and the file is little-endian");

std::string encode_name(const std::string& name) {
  if (name == ".") return "%2E";
  std::string encoded;
  for (const char character : name) {
    if (character == '%') {
      encoded += "%25";
    } else if (character == '/') {
      encoded += "%2F";
    } else {
      encoded += character;
    }
  }
  return encoded;
}

std::uint64_t detail::checksum_of(const void* block, std::int64_t bytes) {
  return XXH3_64bits_dispatch != nullptr ? XXH3_64bits_dispatch(block, bytes)
                                         : hash_bytes(block, bytes);
}

std::string detail::decode_name(std::string_view encoded) {
  using Escape = std::pair<std::string_view, char>;
  constexpr std::array<Escape, 3> escapes = {{{"%25", '%'}, {"%2F", '/'}, {"%2E", '.'}}};
  std::string name;
  while (!encoded.empty()) {
    const auto* escape = std::ranges::find(escapes, encoded.substr(0, 3), &Escape::first);
    const bool escaped = escape != escapes.end();
    name += escaped ? escape->second : encoded.front();
    encoded.remove_prefix(escaped ? 3 : 1);
  }
  return name;
}

}  // namespace lockstep
