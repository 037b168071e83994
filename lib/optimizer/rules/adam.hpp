#pragma once

#include "optimizer/rules/rule.hpp"

namespace lockstep::detail::inline optimizer {

/// Adam and AdamW. For a table it is PyTorch's SparseAdam, which adds `eps` before it corrects the
/// bias.
struct AdamRule {
  static constexpr std::array slots = {"exp_avg", "exp_avg_sq"};
  static constexpr bool suits_tables = true;
  static constexpr Smoothing smoothing = Smoothing::betas;

  static void check(const Hyperparameters& settings) {
    require_fraction(settings.beta1, "beta1");
    require_fraction(settings.beta2, "beta2");
  }
  static std::string describe(const Hyperparameters& settings) {
    return (settings.decoupled ? "AdamW" : "Adam") +
           describe_numbers("(weight_decay {}, betas {} and {}, eps {})",
                            {settings.weight_decay, settings.beta1, settings.beta2, settings.eps});
  }

  LOCKSTEP_HOST_DEVICE static Coefficients<double> prepare(const Hyperparameters& settings,
                                                           std::int64_t step, bool lazy) {
    const auto power = static_cast<double>(step);
    const double root = std::sqrt(1 - std::pow(settings.beta2, power));
    return {.step_size = settings.lr * ((lazy ? root : 1) / (1 - std::pow(settings.beta1, power))),
            .shrink = settings.decoupled ? 1 - (settings.lr * settings.weight_decay) : 1,
            .root_correction = lazy ? 1 : 1 / root,
            .eps = settings.eps,
            .beta1 = settings.beta1,
            .one_minus_beta1 = 1 - settings.beta1,
            .beta2 = settings.beta2,
            .one_minus_beta2 = 1 - settings.beta2};
  }

  template <class W>
  LOCKSTEP_HOST_DEVICE static void apply(const Coefficients<W>& c, W gradient, W& value, W& mean,
                                         W& square) {
    update_moments(c, gradient, mean, square);
    descend(c, value, mean, square);
  }

 protected:
  template <class W>
  LOCKSTEP_HOST_DEVICE static void update_moments(const Coefficients<W>& c, W gradient, W& mean,
                                                  W& square) {
    mean = flush_subnormal(mean + (c.one_minus_beta1 * (gradient - mean)));
    square = flush_subnormal((c.beta2 * square) + (c.one_minus_beta2 * gradient * gradient));
  }

  template <class W>
  LOCKSTEP_HOST_DEVICE static void descend(const Coefficients<W>& c, W& value, W mean, W square) {
    value = (c.shrink * value) -
            (c.step_size * mean / ((std::sqrt(square) * c.root_correction) + c.eps));
  }
};

}  // namespace lockstep::detail::inline optimizer
