#include "checkpoint/format.hpp"

#include <algorithm>
#include <array>
#include <bit>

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
