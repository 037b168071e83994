// 16-bit floats on the host, for which C++20 has no types. Written so that loops vectorise.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace train {

// `round` gives the nearest value that the format has, with ties to even. `encode` takes such a
// value, which must be finite.

struct Fp32 {
  using Stored = float;
  static float round(float x) { return x; }
  static float encode(float x) { return x; }
  static float decode(float x) { return x; }
};

struct Bf16 {
  using Stored = std::uint16_t;
  static float round(float x) {
    const auto bits = std::bit_cast<std::uint32_t>(x);
    return std::bit_cast<float>((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
  }
  static Stored encode(float x) { return std::bit_cast<std::uint32_t>(x) >> 16; }
  static float decode(Stored x) { return std::bit_cast<float>(std::uint32_t{x} << 16); }
};

struct Fp16 {
  using Stored = std::uint16_t;
  static float round(float x) {
    // Adding 2^13 times the leading bit pushes out the 13 bits that fp16 lacks. Scaling by 2^112
    // and back turns what is past its range into infinity.
    const std::int32_t exponent = std::bit_cast<std::int32_t>(x) & 0x7f800000;
    const auto shifter =
        std::bit_cast<float>(std::clamp(exponent, (127 - 14) << 23, (127 + 16) << 23) + (13 << 23));
    return std::copysign(((std::abs(x) + shifter) - shifter) * 0x1p112F * 0x1p-112F, x);
  }
  static Stored encode(float x) {
    const auto bits = std::bit_cast<std::uint32_t>(x * 0x1p-112F);
    return ((bits >> 16) & 0x8000) | ((bits >> 13) & 0x7fff);
  }
  static float decode(Stored x) {
    const std::uint32_t special = (x & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    return std::bit_cast<float>(((x & 0x8000U) << 16) | ((x & 0x7fffU) << 13) | special) * 0x1p112F;
  }
};

}  // namespace train
