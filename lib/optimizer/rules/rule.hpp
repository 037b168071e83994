// What the update rules have in common. A rule is a struct of static members, in a file of its own:
//
// - `slots`: the names of the arrays that it keeps for each tensor.
// - `suits_tables`: whether an element with no gradient can be left alone.
// - `smoothing`: whether it has a momentum or betas, which a program may change as it goes.
// - `check(settings)` refuses what only this rule restricts, and `describe(settings)` names it.
// - `prepare(settings, step, lazy)`: the `Coefficients` of a tensor's update `step`, which counts
//   from 1. `lazy` is true for a table.
// - `apply(c, gradient, value, slots...)`: the update of one element, as PyTorch defines it.
//
// all.hpp lists the rules.
#pragma once

#include <array>
#include <limits>
#include <string>
#include <string_view>

#include "device/numbers.hpp"

namespace lockstep::detail::inline optimizer {

/// Stands for a `CustomRule`, which has no kernel here.
inline constexpr int callers_rule = -1;

/// What `beta1` and `beta2` are to a rule.
enum class Smoothing { none, momentum, betas };

/// A group's settings.
struct Hyperparameters {
  int rule = 0;  ///< Its place in `AllRules`, or `callers_rule`.
  bool nesterov = false;
  bool decoupled = false;  ///< Whether decay shrinks the value (AdamW), or joins the gradient.
  double lr = 0;
  double beta1 = 0;  ///< Or the momentum.
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
};

/// Everything that one tensor's update in one step needs, worked out once.
template <class W>
struct Coefficients {
  W step_size = 0, shrink = 1, root_correction = 1, eps = 0;
  W beta1 = 0, one_minus_beta1 = 1, beta2 = 0, one_minus_beta2 = 1;
  bool nesterov = false;
  // The optimizer sets these, which make the gradient out of the sum for every rule.
  W unscale = 1, clip = 1, decay = 0;

  template <class To>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE Coefficients<To> to() const {
    return {To(step_size),
            To(shrink),
            To(root_correction),
            To(eps),
            To(beta1),
            To(one_minus_beta1),
            To(beta2),
            To(one_minus_beta2),
            nesterov,
            To(unscale),
            To(clip),
            To(decay)};
  }

  /// Two multiplications, so that the bits are those of a gradient that `finish` exposed first.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE W gradient(W sum, W value) const {
    return (sum * unscale * clip) + (decay * value);
  }
};

/// The moments of a dead unit would otherwise stay subnormal, where CPUs are many times slower.
template <class W>
LOCKSTEP_HOST_DEVICE W flush_subnormal(W moment) {
  return std::fabs(moment) < std::numeric_limits<W>::min() ? 0 : moment;
}

// For `check` and `describe`. nvcc reads the rules too, and these keep the formatting away from it.
void require_setting(bool condition, std::string_view complaint);
void require_not_negative(double value, std::string_view name);
/// From 0 up to, but not including, 1.
void require_fraction(double value, std::string_view name);
/// Puts the numbers in place of each "{}" of `format`.
std::string describe_numbers(std::string_view format, std::array<double, 4> numbers);

}  // namespace lockstep::detail::inline optimizer
