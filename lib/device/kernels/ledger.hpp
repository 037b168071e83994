// Kernels that keep a step's accounts on the device, so that the host never has to wait for them.
#pragma once

#include <functional>

#include "device/kernels/kernel.hpp"

namespace lockstep::detail {

/// The numbers that are summed over grains and ranks beside the gradients: a view of f64 values.
struct Ledger {
  static constexpr std::int64_t size_for(std::int64_t tensors) { return 3 + tensors; }

  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& weight() const { return entries[0]; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& loss() const { return entries[1]; }
  /// Those whose weight is not zero.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& grains() const { return entries[2]; }
  /// How many ranks said that they had a gradient for this tensor.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double& claims(std::int64_t tensor) const {
    return entries[3 + tensor];
  }

  double* entries;
};

/// What lasts from step to step.
struct History {
  std::int64_t skipped = 0;
  std::int64_t skipped_in_a_row = 0;
  std::int64_t good_at_this_scale = 0;
  double loss_slot = 0;
  float loss_scale = 1;
};

/// The outcome of a step, the same on every rank.
struct Verdict {
  double loss = 0;
  double weight = 0;
  double norm = 0;
  double unscale = 0;  ///< Turns a sum into the gradient.
  std::int64_t skipped = 0;
  std::int64_t skipped_in_a_row = 0;
  int nonfinite_tensor = -1;
  bool idle = false;
  bool applies = false;  ///< Whether there is to be an update.
};

/// How sums become gradients, once the ledger has been reduced.
struct Scaling {
  Ledger ledger;
  History* history;
  bool mean;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE double divisor() const { return mean ? ledger.weight() : 1; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE double unscale() const {
    return divisor() == 0 ? 0 : 1 / (divisor() * history->loss_scale);
  }
};

/// Enters a finished grain in the ledger. One job.
struct Tally {
  Ledger ledger;
  History* history;
  double weight;
  double host_loss;
  double loss_factor;
  const bool* claimed;
  std::int64_t tensors;  ///< 0 for all but a rank's last grain.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t /*job*/) const {
    crew.each(tensors, [&](std::int64_t i) { ledger.claims(i) = claimed[i] ? 1 : 0; });
    if (!crew.leads()) return;
    ledger.weight() += weight;
    ledger.grains() += weight == 0 ? 0 : 1;
    // The mean of no samples may well be a NaN.
    if (loss_factor != 0) ledger.loss() += (history->loss_slot + host_loss) * loss_factor;
    history->loss_slot = 0;
  }
};

/// Judges a reduced step from its ledger and its blocks' sums of squares, moves the loss scale, and
/// empties the ledger. One job.
struct Assess {
  Scaling scaling;
  const double* squares;
  const int* tensor_of_square;
  std::int64_t square_count;
  const bool* frozen;
  bool* used;
  int tensors;
  std::int64_t growth_interval;  ///< 0 for a fixed scale.
  double max_unscale;  ///< Past it, as with a tiny total weight, unscaling itself overflows.
  Verdict* verdict;
  Verdict* host_copy;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t /*job*/) const {
    const Ledger ledger = scaling.ledger;
    const int unclaimed = crew.reduce(tensors, 0, std::plus<>(), [&](std::int64_t i) {
      const bool claimed = ledger.claims(i) > 0;
      ledger.claims(i) = 0;
      used[i] = claimed && !frozen[i];
      return claimed || frozen[i] ? 0 : 1;
    });
    const double total = crew.sum(square_count, [](double square) { return square; }, squares);
    const bool ordinary = unclaimed == 0 && std::isfinite(total);
    const int culprit = ordinary ? -1 : inspect_squares(crew);
    if (crew.leads()) conclude(total, culprit);
  }

 private:
  /// Marks the tensors that have a gradient, and returns the first that is not finite, or -1.
  LOCKSTEP_HOST_DEVICE int inspect_squares(const auto& crew) const {
    const auto lesser = [](int a, int b) { return a < b ? a : b; };
    const int first = crew.reduce(square_count, tensors, lesser, [&](std::int64_t i) {
      const int tensor = tensor_of_square[i];
      if (squares[i] != 0) used[tensor] = true;
      return std::isfinite(squares[i]) ? tensors : tensor;
    });
    return first == tensors ? -1 : first;
  }

  LOCKSTEP_HOST_DEVICE void conclude(double total, int culprit) const {
    const Ledger ledger = scaling.ledger;
    const bool weighed = scaling.divisor() != 0;
    Verdict result;
    result.weight = ledger.weight();
    result.loss = weighed ? ledger.loss() / scaling.divisor() : 0;
    result.unscale = scaling.unscale();
    result.norm = std::sqrt(total) * std::fabs(result.unscale);
    result.idle = ledger.grains() == 0;
    const bool overflows = std::fabs(result.unscale) > max_unscale && square_count > 0;
    if (culprit < 0 && overflows) culprit = tensor_of_square[0];
    result.nonfinite_tensor = culprit;
    result.applies = weighed && !result.idle && culprit < 0;

    History& history = *scaling.history;
    if (culprit >= 0) {
      ++history.skipped, ++history.skipped_in_a_row;
      rescale(history, 0.5F);
    } else if (!result.idle) {
      history.skipped_in_a_row = 0;
      if (++history.good_at_this_scale >= growth_interval) rescale(history, 2);
    }
    result.skipped = history.skipped;
    result.skipped_in_a_row = history.skipped_in_a_row;
    *verdict = *host_copy = result;
    ledger.weight() = ledger.loss() = ledger.grains() = 0;
  }

  LOCKSTEP_HOST_DEVICE void rescale(History& history, float factor) const {
    history.good_at_this_scale = 0;
    const float scale = history.loss_scale * factor;
    if (growth_interval > 0 && scale >= 0x1p-32F && scale <= 0x1p64F) history.loss_scale = scale;
  }
};

}  // namespace lockstep::detail
