// Kernels on a step's statistics.
#pragma once

#include <functional>

#include "device/kernel.hpp"
#include "model/statistics.hpp"

namespace lockstep::detail::inline reduce {

/// Adds a finished grain's weight and loss into the statistics. One job.
struct AccumulateStatistics {
  StepStatistics statistics;
  StepHistory* history;
  double weight;
  double host_loss;
  double loss_factor;
  const bool* has_gradient;
  std::int64_t tensors;  ///< 0 for all but a rank's last grain.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t /*job*/) const {
    threads.each(tensors, [&](std::int64_t i) {
      statistics.ranks_with_gradient(i) = has_gradient[i] ? 1 : 0;
    });
    if (!threads.leads()) return;
    statistics.weight() += weight;
    statistics.grains() += weight == 0 ? 0 : 1;
    // The mean of no samples may well be a NaN.
    if (loss_factor != 0) statistics.loss() += (history->loss_slot + host_loss) * loss_factor;
    history->loss_slot = 0;
  }
};
LOCKSTEP_KERNEL(AccumulateStatistics);

/// An f64 number in base 256, with a digit for every place that f64 has, and last whatever is not
/// finite. The digits of up to 65,536 such numbers add up exactly in f32, in any order.
struct Digits {
  static constexpr int bits = 8;
  static constexpr int lowest_exponent = -1074;
  static constexpr int places = divide_up(1024 - lowest_exponent, bits);
  static constexpr int size = places + 1;
  static_assert(size == StepStatistics::digits);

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

/// Encodes the statistics in f32, so that they can share a bucket's allreduce and lose no
/// precision, or decodes them. One job.
struct RecodeStatistics {
  enum Direction { encode, decode };
  static constexpr int exact_entries = StepStatistics::exact_entries;

  StepStatistics statistics;
  std::int64_t entries;
  float* recoded;
  Direction direction;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t /*job*/) const {
    for (int entry = 0; entry < exact_entries; ++entry) {
      float* const digits = recoded + (entry * Digits::size);
      if (direction == decode) {
        const double sum = threads.reduce(Digits::size, 0.0, std::plus<>(), [&](int place) {
          return Digits::worth(digits[place], place);
        });
        if (threads.leads()) statistics.entries[entry] = sum;
      } else {
        const double number = statistics.entries[entry];
        threads.each(Digits::size,
                     [&](int place) { digits[place] = Digits::digit(number, place); });
      }
    }
    float* const counts = recoded + (exact_entries * Digits::size);
    threads.each(entries - exact_entries, [&](std::int64_t i) {
      double& count = statistics.entries[exact_entries + i];
      direction == decode ? void(count = counts[i]) : void(counts[i] = static_cast<float>(count));
    });
  }
};
LOCKSTEP_KERNEL(RecodeStatistics);

}  // namespace lockstep::detail::inline reduce
