// Arithmetic on types and shapes.
#pragma once

#include <lockstep/types.hpp>

#include <string>
#include <string_view>

namespace lockstep::detail::inline base {

inline constexpr int max_tensors = 100'000;
inline constexpr int max_dimensions = 16;
/// Of a table. No kernel takes a longer array in one pass.
inline constexpr int max_row_elements = 1 << 30;
inline constexpr int max_name_bytes = 1024;

/// Checksums cover blocks of this many bytes of an array, counted from its start.
inline constexpr std::int64_t checksum_block_bytes = std::int64_t{64} * 1024;

/// The unit of norms, ownership and kernel work. Optimizer state is f32 or f64, so a shard made of
/// whole blocks is made of whole checksum blocks.
inline constexpr std::int64_t block_elements = checksum_block_bytes / 4;

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

constexpr bool is_float(DType type) { return type <= DType::f64; }
constexpr bool is_16_bit_float(DType type) { return type == f16 || type == bf16; }
/// The type in which values of a floating-point type are summed and updated.
constexpr DType wide_type(DType type) { return type == f64 ? f64 : f32; }

inline std::byte* advance(void* data, std::int64_t bytes) {
  return static_cast<std::byte*>(data) + bytes;
}
inline const std::byte* advance(const void* data, std::int64_t bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}

/// Refuses a negative extent, too many dimensions, or more bytes than any machine has.
std::int64_t element_count(const Shape& shape);

/// Refuses a name that is empty, too long, not UTF-8, or holds a NUL.
void check_name(std::string_view name);

/// Such as "f32[256,512]".
std::string describe(DType type, const Shape& shape);

}  // namespace lockstep::detail::inline base
