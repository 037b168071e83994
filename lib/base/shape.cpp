#include "base/shape.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <bit>

#include "base/access.hpp"

namespace lockstep {
namespace {

struct TypeFacts {
  const char* name;
  std::int64_t bytes;
};

const TypeFacts& facts(DType type) {
  static constexpr auto table = std::to_array<TypeFacts>({{"f16", 2},
                                                          {"bf16", 2},
                                                          {"f32", 4},
                                                          {"f64", 8},
                                                          {"i8", 1},
                                                          {"u8", 1},
                                                          {"i16", 2},
                                                          {"u16", 2},
                                                          {"i32", 4},
                                                          {"u32", 4},
                                                          {"i64", 8},
                                                          {"u64", 8}});
  detail::require_known(type, u64, "element type");
  return table[static_cast<std::size_t>(type)];
}

/// Checks the structure of each sequence, which is what tells UTF-8 from Latin-1 or binary data.
bool is_utf8(std::string_view text) {
  int expected = 0;
  for (const char character : text) {
    const int ones = std::countl_one(static_cast<unsigned char>(character));
    if ((ones == 1) != (expected > 0) || ones > 4) return false;
    expected = ones == 1 ? expected - 1 : std::max(ones - 1, 0);
  }
  return expected == 0;
}

}  // namespace

std::int64_t size_of(DType type) { return facts(type).bytes; }
const char* name_of(DType type) { return facts(type).name; }

namespace detail::inline base {

std::int64_t element_count(const Shape& shape) {
  // Small enough that the bytes of `max_tensors` such tensors still add up within 63 bits.
  constexpr std::int64_t max_elements = std::int64_t{1} << 42;
  if (shape.size() > max_dimensions) {
    fail(ErrorCode::limit, "{} dimensions are more than the limit of {}", shape.size(),
         max_dimensions);
  }
  std::int64_t nonzero_product = 1;
  for (const std::int64_t extent : shape) {
    require(extent >= 0, "the shape [{}] has a negative extent", fmt::join(shape, ","));
    if (extent > max_elements / nonzero_product) {
      fail(ErrorCode::limit, "the shape [{}] is past the limit of 2^42 elements",
           fmt::join(shape, ","));
    }
    nonzero_product *= std::max<std::int64_t>(extent, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : nonzero_product;
}

void check_name(std::string_view name) {
  require(!name.empty(), "a name must not be empty");
  if (name.size() > max_name_bytes) {
    fail(ErrorCode::limit, "a name of {} bytes is longer than the limit of {}", name.size(),
         max_name_bytes);
  }
  require(is_utf8(name) && name.find('\0') == std::string_view::npos,
          "a name must be UTF-8 text without NUL characters");
}

std::string describe(DType type, const Shape& shape) {
  return fmt::format("{}[{}]", name_of(type), fmt::join(shape, ","));
}

}  // namespace detail::inline base
}  // namespace lockstep
