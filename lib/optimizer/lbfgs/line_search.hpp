#pragma once

#include "base/saveable.hpp"

namespace lockstep::detail::inline optimizer {

/// Looks along a line for a step that meets the strong Wolfe conditions, by the method of Moré and
/// Thuente (ACM TOMS 20, 1994). The caller evaluates each `step`, and reports to `advance`.
class LineSearch {
 public:
  /// The loss at one step along the line, and its derivative there.
  struct Sample {
    double step = 0, loss = 0, slope = 0;
  };
  /// What the caller has found at `step`.
  struct Trial {
    double loss, slope;
    /// The change of the loss that the gradient at the origin predicts for the move that was made.
    double predicted;
    bool bent;  ///< Whether a bound has bent the line. Enough decrease then ends the search.
  };
  enum class Outcome { accept, go_on, fail };

  LineSearch() = default;
  /// `slope` is negative.
  LineSearch(double loss, double slope, double first_step);

  [[nodiscard]] double step() const { return step_; }
  /// `max_trials` bounds the calls of one search.
  Outcome advance(const Trial& trial, std::int64_t max_trials);
  /// The same for a step at which the loss or the gradient was not finite.
  Outcome retreat(std::int64_t max_trials);

  void add_saved_arrays(std::vector<SavedArray>& arrays);

 private:
  /// Narrows the interval by `sample`, and returns the step to try next.
  double narrow(const Sample& sample, bool sufficient);
  /// Whether rounding leaves nothing to try between the interval's ends.
  [[nodiscard]] bool is_exhausted(double next) const;

  double step_ = 0;
  Sample origin_;
  /// The ends of the interval of uncertainty. `best_` has the lower loss, and slopes down towards
  /// `far_`, which has a meaning only once a minimum is bracketed.
  Sample best_, far_;
  double width_ = 0, earlier_width_ = 0;
  std::int64_t trials_ = 0;
  std::uint8_t bracketed_ = 0;
  /// Whether a trial has had enough decrease and a rising slope. Until then the search minimises
  /// the loss minus the line of sufficient decrease.
  std::uint8_t found_rise_ = 0;
  /// Whether enough decrease alone will do, because the curvature condition cannot be met.
  std::uint8_t settles_ = 0;
};

}  // namespace lockstep::detail::inline optimizer
