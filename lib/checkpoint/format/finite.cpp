#include "checkpoint/format/finite.hpp"

#include <cstring>

#include "base/shape.hpp"
#include "device/host/vectorised.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// The exponent bits of each element in a 64-bit word.
std::uint64_t exponent_mask(DType type) {
  if (type == f16) return 0x7c00'7c00'7c00'7c00;
  if (type == bf16) return 0x7f80'7f80'7f80'7f80;
  return type == f32 ? 0x7f80'0000'7f80'0000 : 0x7ff0'0000'0000'0000;
}

// A number is not finite if its exponent is all ones, and only then does adding one to the exponent
// carry into the sign bit. Integer arithmetic also cannot trigger a host's floating-point traps.
bool floats_are_finite(const void* data, std::int64_t bytes, DType type) {
  const std::uint64_t exponents = exponent_mask(type);
  const std::uint64_t ones = exponents & ~(exponents << 1);
  const std::int64_t words = bytes / 8;
  std::uint64_t sums = 0;
#pragma omp simd reduction(| : sums)
  for (std::int64_t i = 0; i < words; ++i) {
    std::uint64_t word = 0;
    std::memcpy(&word, advance(data, 8 * i), 8);
    sums |= (word & exponents) + ones;
  }
  std::uint64_t tail = 0;
  if (bytes % 8 != 0) std::memcpy(&tail, advance(data, 8 * words), bytes % 8);
  return ((sums | ((tail & exponents) + ones)) & ~exponents) == 0;
}

}  // namespace

bool all_finite(const void* data, std::int64_t bytes, DType type) {
  bool finite = true;
  if (is_float(type)) run_vectorised([&] { finite = floats_are_finite(data, bytes, type); });
  return finite;
}

}  // namespace lockstep::detail::inline checkpoint
