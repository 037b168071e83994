// The optimizers' mathematics, as PyTorch defines it, for one element.
#pragma once

#include <limits>

#include "device/numbers.hpp"

namespace lockstep::detail {

enum class Method : int { sgd, momentum, adam, adagrad };

/// A group's settings.
struct Hyperparameters {
  Method method = Method::sgd;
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
  W unscale, clip;
  W decay, shrink;
  W beta1, one_minus_beta1, beta2, one_minus_beta2;
  W eps, root_correction, step_size;
  bool nesterov;

  template <class To>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE Coefficients<To> to() const {
    return {To(unscale),         To(clip),  To(decay),           To(shrink), To(beta1),
            To(one_minus_beta1), To(beta2), To(one_minus_beta2), To(eps),    To(root_correction),
            To(step_size),       nesterov};
  }

  /// Two multiplications, so that the bits are those of a gradient that `finish` exposed first.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE W gradient(W sum, W value) const {
    return (sum * unscale * clip) + (decay * value);
  }

  LOCKSTEP_HOST_DEVICE void sgd(W sum, W& value) const {
    value -= step_size * gradient(sum, value);
  }

  LOCKSTEP_HOST_DEVICE void momentum(W sum, W& value, W& velocity) const {
    const W g = gradient(sum, value);
    velocity = flushed((beta1 * velocity) + g);
    value -= step_size * (nesterov ? g + (beta1 * velocity) : velocity);
  }

  LOCKSTEP_HOST_DEVICE void adam(W sum, W& value, W& mean, W& square) const {
    const W g = gradient(sum, value);
    mean = flushed(mean + (one_minus_beta1 * (g - mean)));
    square = flushed((beta2 * square) + (one_minus_beta2 * g * g));
    value = (shrink * value) - (step_size * mean / ((std::sqrt(square) * root_correction) + eps));
  }

  LOCKSTEP_HOST_DEVICE void adagrad(W sum, W& value, W& square) const {
    const W g = gradient(sum, value);
    square += g * g;
    value -= step_size * g / (std::sqrt(square) + eps);
  }

 private:
  /// The moments of a dead unit would otherwise stay subnormal, where CPUs are many times slower.
  LOCKSTEP_HOST_DEVICE static W flushed(W moment) {
    return std::fabs(moment) < std::numeric_limits<W>::min() ? 0 : moment;
  }
};

/// For a tensor's update number `step`, from 1. `lazy` is for tables, whose Adam is SparseAdam.
LOCKSTEP_HOST_DEVICE inline Coefficients<double> coefficients(const Hyperparameters& group,
                                                              std::int64_t step, bool lazy,
                                                              double unscale, double clip) {
  double step_size = group.lr;
  double root_correction = 1;
  if (group.method == Method::adam) {
    const auto power = static_cast<double>(step);
    const double root = std::sqrt(1 - std::pow(group.beta2, power));
    step_size *= (lazy ? root : 1) / (1 - std::pow(group.beta1, power));
    root_correction = lazy ? 1 : 1 / root;
  }
  return {.unscale = unscale,
          .clip = clip,
          .decay = group.decoupled ? 0 : group.weight_decay,
          .shrink = group.decoupled ? 1 - (group.lr * group.weight_decay) : 1,
          .beta1 = group.beta1,
          .one_minus_beta1 = 1 - group.beta1,
          .beta2 = group.beta2,
          .one_minus_beta2 = 1 - group.beta2,
          .eps = group.eps,
          .root_correction = root_correction,
          .step_size = step_size,
          .nesterov = group.nesterov};
}

}  // namespace lockstep::detail
