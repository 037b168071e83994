// The ledger as f32 numbers, so that it can share a bucket's allreduce and lose no precision.
#pragma once

#include <functional>

#include "device/kernels/ledger.hpp"

namespace lockstep::detail {

/// An f64 number in base 256, with a digit for every place that f64 has, and last whatever is not
/// finite. The digits of up to 65,536 such numbers add up exactly in f32, in any order.
struct Digits {
  static constexpr int bits = 8;
  static constexpr int lowest_exponent = -1074;
  static constexpr int places = divide_up(1024 - lowest_exponent, bits);
  static constexpr int size = places + 1;

  LOCKSTEP_HOST_DEVICE static float digit(double number, int place) {
    if (!std::isfinite(number)) return place == places ? static_cast<float>(number) : 0;
    int exponent = 0;
    const auto mantissa =
        static_cast<std::uint64_t>(std::fabs(std::frexp(number, &exponent)) * 0x1p53);
    const int shift = lowest_exponent + (place * bits) - (exponent - 53);
    if (shift <= -bits || shift >= 53) return 0;
    const auto value =
        static_cast<float>((shift < 0 ? mantissa << -shift : mantissa >> shift) & 255U);
    return number < 0 ? -value : value;
  }

  LOCKSTEP_HOST_DEVICE static double worth(double digit, int place) {
    return digit == 0 ? 0 : std::ldexp(digit, lowest_exponent + (place * bits));
  }
};

/// Copies the ledger to its f32 form, or back. One job.
struct RecodeLedger {
  /// The weight and the loss take digits. The other entries are small counts.
  static constexpr int exact_entries = 2;
  static constexpr std::int64_t size_for(std::int64_t entries) {
    return (exact_entries * Digits::size) + entries - exact_entries;
  }

  Ledger ledger;
  std::int64_t entries;
  float* recoded;
  bool back;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t /*job*/) const {
    for (int entry = 0; entry < exact_entries; ++entry) {
      float* const digits = recoded + (entry * Digits::size);
      if (back) {
        const double sum = crew.reduce(Digits::size, 0.0, std::plus<>(), [&](int place) {
          return Digits::worth(digits[place], place);
        });
        if (crew.leads()) ledger.entries[entry] = sum;
      } else {
        const double number = ledger.entries[entry];
        crew.each(Digits::size, [&](int place) { digits[place] = Digits::digit(number, place); });
      }
    }
    float* const counts = recoded + (exact_entries * Digits::size);
    crew.each(entries - exact_entries, [&](std::int64_t i) {
      double& count = ledger.entries[exact_entries + i];
      back ? void(count = counts[i]) : void(counts[i] = static_cast<float>(count));
    });
  }
};

}  // namespace lockstep::detail
