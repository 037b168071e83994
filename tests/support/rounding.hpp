// Element types worked out in plain fp64 arithmetic, sharing no code with the library's
// conversions.
#pragma once

#include <lockstep/types.hpp>

#include <span>

namespace lockstep::test {

/// Tests hold elements of every type as doubles.
using Numbers = std::vector<double>;

/// The distance from 1 to the next value of a floating-point type.
double epsilon_of(DType type);

/// The nearest value of a floating-point type, ties to even.
double round_to(DType type, double value);

/// The bits of the nearest f16 or bf16, and the value of such bits.
std::uint16_t to_bits(DType type, double value);
double from_bits(DType type, std::uint16_t bits);

std::vector<std::byte> encode(DType type, const Numbers& numbers);
Numbers decode(DType type, std::span<const std::byte> bytes);

}  // namespace lockstep::test
