#pragma once

#include "optimizer/rules/adam.hpp"

namespace lockstep::detail::inline optimizer {

/// Adam or AdamW that divides by the largest second moment so far.
struct AmsGradRule : AdamRule {
  static constexpr std::array slots = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};

  static std::string describe(const Hyperparameters& settings) {
    return AdamRule::describe(settings) + " with amsgrad";
  }

  template <class W>
  LOCKSTEP_HOST_DEVICE static void apply(const Coefficients<W>& c, W gradient, W& value, W& mean,
                                         W& square, W& max_square) {
    update_moments(c, gradient, mean, square);
    max_square = square > max_square ? square : max_square;
    descend(c, value, mean, max_square);
  }
};

}  // namespace lockstep::detail::inline optimizer
