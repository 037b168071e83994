#pragma once

#include <cmath>
#include <numbers>
#include <string>

#include "device/numbers.hpp"

namespace lockstep::detail::inline optimizer {

/// What stands behind a `Schedule`. Kernels evaluate it, so that it advances inside a graph.
struct RateCurve {
  /// Checkpoints hold these numbers.
  enum Kind : int { none, constant, linear, cosine, step_decay };

  /// The rate of the update that has `updates` before it.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double rate(double lr, std::int64_t updates) const {
    if (updates < warmup)
      return lr * static_cast<double>(updates + 1) / static_cast<double>(warmup);
    if (kind == none || kind == constant) return lr;
    if (kind == step_decay) {
      const std::int64_t decays = (updates - warmup) / length;
      return lr * std::pow(factor, static_cast<double>(decays));
    }
    if (updates >= length) return lr * factor;
    const double done =
        static_cast<double>(updates - warmup) / static_cast<double>(length - warmup);
    const double left = kind == linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
    return lr * (factor + ((1 - factor) * left));
  }

  void check() const;
  [[nodiscard]] std::string describe() const;
  bool operator==(const RateCurve&) const = default;

  Kind kind = none;
  std::int64_t warmup = 0;
  std::int64_t length = 0;  ///< The schedule's `total`, or its `every`.
  double factor = 0;        ///< Its `end`, or its `factor`.
};

}  // namespace lockstep::detail::inline optimizer
