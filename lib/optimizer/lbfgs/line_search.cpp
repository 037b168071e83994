#include "optimizer/lbfgs/line_search.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

namespace lockstep::detail::inline optimizer {
namespace {

using Sample = LineSearch::Sample;

/// The constants of the Wolfe conditions, as L-BFGS-B has them.
constexpr double least_decrease = 1e-3, most_slope = 0.9;
/// The interval must shrink to this part of its width in two trials, or else it is halved.
constexpr double least_shrinkage = 0.66;
/// An interval this narrow, relative to its steps, is not worth searching.
constexpr double narrowest = 0.1;
/// Until a minimum is bracketed, each advance is between these multiples of the one before.
constexpr double least_growth = 1.1, most_growth = 4;
/// A step grows by this factor as long as rounding hides all of the move.
constexpr double unseen_growth = 32;
constexpr double max_step = 1e30;

/// The local minimum of the cubic that has the losses and slopes of both, if it has one.
std::optional<double> cubic_minimum(const Sample& a, const Sample& b) {
  const double span = b.step - a.step;
  const double theta = (3 * (a.loss - b.loss) / span) + a.slope + b.slope;
  const double scale = std::max({std::fabs(theta), std::fabs(a.slope), std::fabs(b.slope)});
  const double square = std::pow(theta / scale, 2) - ((a.slope / scale) * (b.slope / scale));
  if (!(square > 0)) return {};
  const double gamma = std::copysign(scale * std::sqrt(square), span);
  return a.step + (span * (gamma - a.slope + theta) / ((2 * gamma) - a.slope + b.slope));
}

/// That of the parabola with both losses and the slope of `a`.
double parabola_minimum(const Sample& a, const Sample& b) {
  const double span = b.step - a.step;
  return a.step + (span * a.slope / (2 * (((a.loss - b.loss) / span) + a.slope)));
}

/// Where the slope would be zero if it were linear.
double secant_zero(const Sample& a, const Sample& b) {
  return a.step + ((b.step - a.step) * a.slope / (a.slope - b.slope));
}

double nearer(double to, double a, double b) {
  return std::fabs(a - to) < std::fabs(b - to) ? a : b;
}
double farther(double from, double a, double b) { return nearer(from, a, b) == a ? b : a; }

bool slopes_oppose(const Sample& a, const Sample& b) {
  return (a.slope < 0 && b.slope > 0) || (a.slope > 0 && b.slope < 0);
}

/// The paper's four cases. `far` is null until a minimum is bracketed.
double choose_step(const Sample& best, const Sample& trial, const Sample* far) {
  if (trial.loss > best.loss) {  // A minimum lies between them, probably near `best`.
    const double parabola = parabola_minimum(best, trial);
    const double cubic = cubic_minimum(best, trial).value_or(parabola);
    return nearer(best.step, cubic, parabola) == cubic ? cubic : (cubic + parabola) / 2;
  }
  const double secant = secant_zero(trial, best);
  if (slopes_oppose(best, trial))  // A minimum lies between them.
    return farther(trial.step, cubic_minimum(trial, best).value_or(secant), secant);

  const double advance = trial.step - best.step;
  const double limit = far != nullptr ? far->step : trial.step + (most_growth * advance);
  if (std::fabs(trial.slope) >= std::fabs(best.slope))  // It is getting steeper.
    return far != nullptr ? cubic_minimum(trial, *far).value_or(limit) : limit;

  // It is levelling out, towards a minimum beyond the trial.
  double cubic = cubic_minimum(trial, best).value_or(limit);
  if ((cubic - trial.step) * advance <= 0) cubic = limit;
  if (far == nullptr) {
    return std::max(std::min(farther(trial.step, cubic, secant), limit),
                    trial.step + (least_growth * advance));
  }
  return nearer(trial.step, nearer(trial.step, cubic, secant),
                trial.step + (least_shrinkage * (limit - trial.step)));
}

}  // namespace

LineSearch::LineSearch(double loss, double slope, double first_step)
    : step_(std::min(first_step, max_step)),
      origin_{0, loss, slope},
      best_(origin_),
      far_(origin_),
      width_(max_step),
      earlier_width_(2 * max_step) {}

LineSearch::Outcome LineSearch::advance(const Trial& trial, std::int64_t max_trials) {
  const bool sufficient =
      trial.predicted < 0 && trial.loss <= origin_.loss + (least_decrease * trial.predicted);
  const bool level = std::fabs(trial.slope) <= -most_slope * origin_.slope;
  const bool is_last = ++trials_ >= max_trials;
  if (sufficient && level) return Outcome::accept;
  if (sufficient && trial.loss < origin_.loss && (trial.bent || is_last || settles_ != 0))
    return Outcome::accept;
  if (is_last) return Outcome::fail;
  if (trial.predicted == 0 && best_.step == 0 && bracketed_ == 0 && settles_ == 0) {
    step_ = std::min(step_ * unseen_growth, max_step);
    return Outcome::go_on;
  }

  const double next = narrow({step_, trial.loss, trial.slope}, sufficient);
  if (!is_exhausted(next)) {
    step_ = next;
    return Outcome::go_on;
  }
  if (best_.loss >= origin_.loss) return Outcome::fail;
  if (best_.step == step_) return sufficient ? Outcome::accept : Outcome::fail;
  step_ = best_.step;  // The caller has kept no gradient from there.
  settles_ = 1;
  return Outcome::go_on;
}

LineSearch::Outcome LineSearch::retreat(std::int64_t max_trials) {
  step_ = best_.step + ((step_ - best_.step) / most_growth);
  settles_ = 1;
  return ++trials_ >= max_trials ? Outcome::fail : Outcome::go_on;
}

double LineSearch::narrow(const Sample& sample, bool sufficient) {
  if (sufficient && sample.slope >= 0) found_rise_ = 1;
  const bool tilts = found_rise_ == 0 && !sufficient && sample.loss <= best_.loss;
  const auto tilted = [tilt = tilts ? least_decrease * origin_.slope : 0](const Sample& plain) {
    return Sample{plain.step, plain.loss - (tilt * plain.step), plain.slope - tilt};
  };
  const Sample best = tilted(best_), trial = tilted(sample), far = tilted(far_);
  const double next = choose_step(best, trial, bracketed_ != 0 ? &far : nullptr);

  if (trial.loss > best.loss) {
    far_ = sample;
    bracketed_ = 1;
  } else {
    if (slopes_oppose(best, trial)) {
      far_ = best_;
      bracketed_ = 1;
    }
    best_ = sample;
  }
  if (bracketed_ == 0) return std::fmin(next, max_step);

  const auto [low, high] = std::minmax(best_.step, far_.step);
  const bool shrinks = high - low < least_shrinkage * earlier_width_;
  earlier_width_ = std::exchange(width_, high - low);
  return shrinks && next > low && next < high ? next : (low + high) / 2;
}

bool LineSearch::is_exhausted(double next) const {
  if (bracketed_ == 0) return next <= best_.step;
  return width_ <= narrowest * std::max(best_.step, far_.step);
}

void LineSearch::add_saved_arrays(std::vector<SavedArray>& arrays) {
  const auto add = [&](const std::string& name, auto& field) {
    arrays.push_back(required_array("line_search", name, &field));
  };
  add("step", step_);
  for (const auto& [name, sample] :
       {std::pair{"origin_", &origin_}, {"best_", &best_}, {"far_", &far_}}) {
    add(name + std::string("step"), sample->step);
    add(name + std::string("loss"), sample->loss);
    add(name + std::string("slope"), sample->slope);
  }
  add("width", width_);
  add("earlier_width", earlier_width_);
  add("trials", trials_);
  add("bracketed", bracketed_);
  add("found_rise", found_rise_);
  add("settles", settles_);
}

}  // namespace lockstep::detail::inline optimizer
