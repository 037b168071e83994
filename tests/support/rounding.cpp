#include "support/rounding.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace lockstep::test {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// A binary floating-point format of 16 bits.
struct Format {
  int fraction_bits;
  int bias;

  /// The exponent of a finite magnitude. Subnormals share that of the least normal number.
  [[nodiscard]] int exponent(double magnitude) const {
    return magnitude == 0 ? 1 - bias : std::max(std::ilogb(magnitude), 1 - bias);
  }
  [[nodiscard]] int infinity_bits() const { return (2 * bias + 1) << fraction_bits; }
};

Format format_of(DType type) { return type == f16 ? Format{10, 15} : Format{7, 127}; }

/// Calls `action` with a zero of the built-in type that has the representation of `type`.
template <class Action>
void with_storage(DType type, Action action) {
  const auto try_each = [&](auto... zeros) {
    ((dtype_of<decltype(zeros)>() == type ? action(zeros) : void()), ...);
  };
  if (type == f16 || type == bf16) return action(std::uint16_t{});
  try_each(float{}, double{}, std::int8_t{}, std::uint8_t{}, std::int16_t{}, std::uint16_t{},
           std::int32_t{}, std::uint32_t{}, std::int64_t{}, std::uint64_t{});
}

}  // namespace

double epsilon_of(DType type) {
  if (type == f64) return std::numeric_limits<double>::epsilon();
  if (type == f32) return std::numeric_limits<float>::epsilon();
  return std::ldexp(1, -format_of(type).fraction_bits);
}

double round_to(DType type, double value) {
  if (type == f64) return value;
  if (type == f32) return static_cast<float>(value);
  return from_bits(type, to_bits(type, value));
}

std::uint16_t to_bits(DType type, double value) {
  const Format format = format_of(type);
  const double magnitude = std::abs(value);
  int bits = format.infinity_bits();
  if (std::isnan(value)) {
    bits |= 1 << (format.fraction_bits - 1);
  } else if (magnitude < infinity) {
    // The significand's leading 1 carries into the exponent field, as does rounding up.
    const int exponent = format.exponent(magnitude);
    const double significand =
        std::nearbyint(std::ldexp(magnitude, format.fraction_bits - exponent));
    bits = std::min(bits, ((exponent + format.bias - 1) << format.fraction_bits) +
                              static_cast<int>(significand));
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

double from_bits(DType type, std::uint16_t bits) {
  const Format format = format_of(type);
  const double sign = (bits & 0x8000) != 0 ? -1 : 1;
  const int magnitude = bits & 0x7fff;
  if (magnitude > format.infinity_bits()) return std::numeric_limits<double>::quiet_NaN();
  if (magnitude == format.infinity_bits()) return sign * infinity;
  const int field = std::max(magnitude >> format.fraction_bits, 1);
  const int significand = magnitude - ((field - 1) << format.fraction_bits);
  return sign * std::ldexp(significand, field - format.bias - format.fraction_bits);
}

std::vector<std::byte> encode(DType type, const Numbers& numbers) {
  std::vector<std::byte> bytes(numbers.size() * static_cast<std::size_t>(size_of(type)));
  const bool half = type == f16 || type == bf16;
  with_storage(type, [&]<class T>(T /*zero*/) {
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      const T element =
          half ? static_cast<T>(to_bits(type, numbers[i])) : static_cast<T>(numbers[i]);
      std::memcpy(&bytes[i * sizeof(T)], &element, sizeof(T));
    }
  });
  return bytes;
}

Numbers decode(DType type, std::span<const std::byte> bytes) {
  Numbers numbers(bytes.size() / static_cast<std::size_t>(size_of(type)));
  const bool half = type == f16 || type == bf16;
  with_storage(type, [&]<class T>(T element) {
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
      numbers[i] = half ? from_bits(type, static_cast<std::uint16_t>(element))
                        : static_cast<double>(element);
    }
  });
  return numbers;
}

}  // namespace lockstep::test
