#pragma once

#include <cstring>
#include <functional>

#include "device/kernel.hpp"
#include "model/statistics.hpp"

namespace lockstep::detail::inline step {

/// The outcome of a step, the same on every rank.
struct Verdict {
  /// What clipping to `max_norm` multiplies the gradient by. 0 means no clipping.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double clip_factor(double max_norm) const {
    return max_norm > 0 ? std::fmin(max_norm / (norm + 1e-6), 1.0) : 1;
  }

  /// The host may read a verdict while a GPU is writing the next. It then finds a `seal` that is
  /// not this hash of the step's results.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE std::uint64_t hash() const {
    auto result = static_cast<std::uint64_t>(step);
    const auto mix = [&](const auto& field) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, &field, sizeof bits);
      result = (result ^ (result >> 29)) * 0x9e3779b97f4a7c15 + bits;
    };
    mix(loss), mix(weight), mix(norm), mix(skipped);
    return result;
  }

  std::int64_t step = 0;
  double loss = 0;
  double weight = 0;
  double norm = 0;
  double unscale = 0;  ///< Turns a sum into the gradient.
  std::int64_t skipped = 0;
  std::int64_t skipped_in_a_row = 0;
  std::uint64_t seal = 0;
  int nonfinite_tensor = -1;
  bool idle = false;
  bool applies = false;  ///< Whether there is to be an update.
};

/// Judges a reduced step from its statistics and its squared norms, moves the loss scale, and
/// empties the statistics. One job.
struct DecideVerdict {
  Scaling scaling;
  const double* squares;
  const int* tensor_of_square;
  std::int64_t square_count;
  const bool* frozen;
  bool* used;
  int tensors;
  std::int64_t growth_interval;  ///< 0 for a fixed scale.
  double max_unscale;  ///< Past it, as with a tiny total weight, unscaling itself overflows.
  double norm_limit;   ///< Past it the step is skipped. 0 for none.
  Verdict* verdict;
  Verdict* host_copy;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t /*job*/) const {
    const StepStatistics statistics = scaling.statistics;
    const int unclaimed = threads.reduce(tensors, 0, std::plus<>(), [&](std::int64_t i) {
      const bool has_gradient = statistics.ranks_with_gradient(i) > 0;
      statistics.ranks_with_gradient(i) = 0;
      used[i] = has_gradient && !frozen[i];
      return has_gradient || frozen[i] ? 0 : 1;
    });
    const double total = threads.sum(square_count, [](double square) { return square; }, squares);
    const bool ordinary = unclaimed == 0 && std::isfinite(total);
    const int culprit = ordinary ? -1 : inspect_squares(threads);
    if (threads.leads()) conclude(total, culprit);
  }

 private:
  /// Marks the tensors that have a gradient, and returns the first that is not finite, or -1.
  LOCKSTEP_HOST_DEVICE int inspect_squares(const auto& threads) const {
    const auto lesser = [](int a, int b) { return a < b ? a : b; };
    const int first = threads.reduce(square_count, tensors, lesser, [&](std::int64_t i) {
      const int tensor = tensor_of_square[i];
      if (squares[i] != 0) used[tensor] = true;
      return std::isfinite(squares[i]) ? tensors : tensor;
    });
    return first == tensors ? -1 : first;
  }

  LOCKSTEP_HOST_DEVICE void conclude(double total, int culprit) const {
    const StepStatistics statistics = scaling.statistics;
    const bool weighed = scaling.divisor() != 0;
    Verdict result;
    result.weight = statistics.weight();
    result.loss = weighed ? statistics.loss() / scaling.divisor() : 0;
    result.unscale = scaling.unscale();
    result.norm = std::sqrt(total) * std::fabs(result.unscale);
    result.idle = statistics.grains() == 0;
    const bool overflows = std::fabs(result.unscale) > max_unscale && square_count > 0;
    if (culprit < 0 && overflows) culprit = tensor_of_square[0];
    result.nonfinite_tensor = culprit;
    const bool spikes = norm_limit > 0 && result.norm > norm_limit;
    result.applies = weighed && !result.idle && culprit < 0 && !spikes;

    StepHistory& history = *scaling.history;
    if (culprit >= 0) {
      ++history.skipped, ++history.skipped_in_a_row;
      rescale(history, 0.5F);
    } else if (spikes) {
      ++history.skipped, ++history.skipped_in_a_row;
    } else if (!result.idle) {
      history.skipped_in_a_row = 0;
      if (++history.good_at_this_scale >= growth_interval) rescale(history, 2);
    }
    result.step = ++history.steps;
    result.skipped = history.skipped;
    result.skipped_in_a_row = history.skipped_in_a_row;
    result.seal = result.hash();
    *verdict = *host_copy = result;
    statistics.weight() = statistics.loss() = statistics.grains() = 0;
  }

  LOCKSTEP_HOST_DEVICE void rescale(StepHistory& history, float factor) const {
    history.good_at_this_scale = 0;
    const float scale = history.loss_scale * factor;
    if (growth_interval > 0 && scale >= 0x1p-32F && scale <= 0x1p64F) history.loss_scale = scale;
  }
};
LOCKSTEP_KERNEL(DecideVerdict);

/// Counts the last step as skipped, unless it was to update nothing anyway. One job.
struct Veto {
  StepHistory* history;
  Verdict* verdict;
  Verdict* host_copy;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t /*job*/) const {
    if (!threads.leads() || !verdict->applies) return;
    Verdict result = *verdict;
    result.applies = false;
    result.skipped = ++history->skipped;
    ++history->skipped_in_a_row;  // By this, error feedback drops the step's residuals.
    result.seal = result.hash();
    *verdict = *host_copy = result;
  }
};
LOCKSTEP_KERNEL(Veto);

}  // namespace lockstep::detail::inline step
