#pragma once

#include "optimizer/rules/rule.hpp"

namespace lockstep::detail::inline optimizer {

struct AdagradRule {
  static constexpr std::array slots = {"sum"};
  static constexpr bool suits_tables = true;
  static constexpr Smoothing smoothing = Smoothing::none;

  static void check(const Hyperparameters& /*settings*/) {}
  static std::string describe(const Hyperparameters& settings) {
    return describe_numbers("Adagrad(weight_decay {}, eps {})",
                            {settings.weight_decay, settings.eps});
  }

  LOCKSTEP_HOST_DEVICE static Coefficients<double> prepare(const Hyperparameters& settings,
                                                           std::int64_t /*step*/, bool /*lazy*/) {
    return {.step_size = settings.lr, .eps = settings.eps};
  }

  template <class W>
  LOCKSTEP_HOST_DEVICE static void apply(const Coefficients<W>& c, W gradient, W& value,
                                         W& square) {
    square += gradient * gradient;
    value -= c.step_size * gradient / (std::sqrt(square) + c.eps);
  }
};

}  // namespace lockstep::detail::inline optimizer
