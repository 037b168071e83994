#pragma once

#include "optimizer/rules/rule.hpp"

namespace lockstep::detail::inline optimizer {

struct SgdRule {
  static constexpr std::array<const char*, 0> slots = {};
  static constexpr bool suits_tables = true;
  static constexpr Smoothing smoothing = Smoothing::none;

  static void check(const Hyperparameters& settings) {
    require_setting(!settings.nesterov, "nesterov needs a momentum above 0");
  }
  static std::string describe(const Hyperparameters& settings) {
    return describe_numbers("SGD(weight_decay {}, momentum {}",
                            {settings.weight_decay, settings.beta1}) +
           (settings.nesterov ? ", nesterov)" : ")");
  }

  LOCKSTEP_HOST_DEVICE static Coefficients<double> prepare(const Hyperparameters& settings,
                                                           std::int64_t /*step*/, bool /*lazy*/) {
    return {.step_size = settings.lr, .beta1 = settings.beta1, .nesterov = settings.nesterov};
  }

  template <class W>
  LOCKSTEP_HOST_DEVICE static void apply(const Coefficients<W>& c, W gradient, W& value) {
    value -= c.step_size * gradient;
  }
};

struct MomentumRule : SgdRule {
  static constexpr std::array slots = {"momentum"};
  static constexpr bool suits_tables = false;
  static constexpr Smoothing smoothing = Smoothing::momentum;

  static void check(const Hyperparameters& settings) {
    require_not_negative(settings.beta1, "momentum");
  }

  template <class W>
  LOCKSTEP_HOST_DEVICE static void apply(const Coefficients<W>& c, W gradient, W& value,
                                         W& velocity) {
    velocity = flush_subnormal((c.beta1 * velocity) + gradient);
    value -= c.step_size * (c.nesterov ? gradient + (c.beta1 * velocity) : velocity);
  }
};

}  // namespace lockstep::detail::inline optimizer
