#include "optimizer/scenario/reference.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/test/utils/basic_cstring/io.hpp>
#include <cmath>

#include "optimizer/scenario/workload.hpp"

namespace lockstep::test {
namespace {

struct Element {
  double value = 0;
  double first = 0;   ///< The momentum, or the mean gradient.
  double second = 0;  ///< The mean or the sum of squared gradients.
  double largest_second = 0;
  double gradient = 0;
  bool touched = false;
};

struct Update {
  double lr;
  int count;  ///< Of this tensor's updates, this one included.
  bool lazy;
};

void apply(const SGD& rule, const Update& update, Element& x) {
  const double g = x.gradient + rule.weight_decay * x.value;
  x.first = rule.momentum * x.first + g;
  x.value -= update.lr * (rule.nesterov ? g + rule.momentum * x.first : x.first);
}

void apply(const Adam& rule, const Update& update, Element& x) {
  const double g = x.gradient + rule.weight_decay * x.value;
  x.first = rule.beta1 * x.first + (1 - rule.beta1) * g;
  x.second = rule.beta2 * x.second + (1 - rule.beta2) * g * g;
  const double mean = x.first / (1 - std::pow(rule.beta1, update.count));
  const double correction = std::sqrt(1 - std::pow(rule.beta2, update.count));
  // SparseAdam adds eps before the bias correction, and Adam after it.
  const double eps = update.lazy ? rule.eps / correction : rule.eps;
  x.largest_second = std::max(x.largest_second, x.second);
  const double second = rule.amsgrad ? x.largest_second : x.second;
  x.value -= update.lr * mean / (std::sqrt(second) / correction + eps);
}

void apply(const AdamW& rule, const Update& update, Element& x) {
  x.value *= 1 - update.lr * rule.weight_decay;
  apply(Adam{rule.lr, rule.beta1, rule.beta2, rule.eps, 0, rule.amsgrad}, update, x);
}

void apply(const Adagrad& rule, const Update& update, Element& x) {
  const double g = x.gradient + rule.weight_decay * x.value;
  x.second += g * g;
  x.value -= update.lr * g / (std::sqrt(x.second) + rule.eps);
}

struct ReferenceTensor {
  std::vector<Element> elements;
  bool used = false;
  int updates = 0;
  double travel = 0;  ///< The largest change of each step, added up: what errors are relative to.

  void add(const Contribution& part, double factor) {
    used = true;
    const std::size_t width = part.values.size() / std::max<std::size_t>(part.rows.size(), 1);
    for (std::size_t i = 0; i < part.values.size(); ++i) {
      const std::size_t row =
          part.rows.empty() ? 0 : static_cast<std::size_t>(part.rows[i / width]);
      Element& element = elements[row * width + i % width];
      element.gradient += factor * part.values[i];
      element.touched = true;
    }
  }

  void update(const AnyRule& rule, const Update& update, double factor) {
    double largest = 0;
    for (Element& element : elements) {
      if (!element.touched) continue;
      const double before = element.value;
      element.gradient *= factor;
      std::visit([&](const auto& known) { apply(known, update, element); }, rule);
      largest = std::max(largest, std::abs(element.value - before));
    }
    travel += largest;
  }

  [[nodiscard]] Numbers values() const {
    Numbers result(elements.size());
    std::ranges::transform(elements, result.begin(), &Element::value);
    return result;
  }

  void clear() {
    used = false;
    for (Element& element : elements) element.gradient = 0, element.touched = false;
  }
};

class Reference {
 public:
  explicit Reference(const Scenario& scenario)
      : scenario_(&scenario), tensors_(scenario.tensors.size()) {
    for (TensorId id = 0; id < scenario.size(); ++id) {
      for (const double value : initial_values(scenario, id))
        tensor(id).elements.push_back({value});
    }
  }

  ReferenceTensor& tensor(TensorId id) { return tensors_[static_cast<std::size_t>(id)]; }

  StepResult step(int step) {
    const StepResult result = reduce(step);
    const double clip = scenario_->optimizer.clip;
    const double factor = clip > 0 ? std::min(1.0, clip / (result.norm + 1e-6)) : 1;
    for (TensorId id = 0; id < scenario_->size(); ++id) {
      const TensorCase& spec = scenario_->tensor(id);
      if (tensor(id).used && result.nonfinite < 0) {
        const Update update{scenario_->rate(spec.group, step), ++tensor(id).updates, spec.table};
        tensor(id).update(scenario_->rules[static_cast<std::size_t>(spec.group)], update, factor);
      }
      tensor(id).clear();
    }
    return result;
  }

 private:
  StepResult reduce(int step) {
    const int grains = grain_count(*scenario_, step);
    StepResult result{.idle = grains == 0};
    for (int grain = 0; grain < grains; ++grain)
      result.weight += grain_weight(*scenario_, step, grain);
    for (int grain = 0; grain < grains; ++grain) {
      double factor = 1;
      if (scenario_->replica.grain == Reduction::mean)
        factor *= grain_weight(*scenario_, step, grain);
      if (scenario_->replica.result == Reduction::mean) factor /= result.weight;
      result.loss += factor * grain_loss(*scenario_, step, grain);
      for (TensorId id = 0; id < scenario_->size(); ++id) {
        if (const auto part = contribution(*scenario_, step, grain, id))
          tensor(id).add(*part, factor);
      }
    }
    for (TensorId id = 0; id < scenario_->size(); ++id) {
      for (const Element& x : tensor(id).elements) result.norm += x.gradient * x.gradient;
      if (result.nonfinite < 0 && !std::isfinite(result.norm)) result.nonfinite = id;
    }
    result.norm = std::sqrt(result.norm);
    return result;
  }

  const Scenario* scenario_;
  std::vector<ReferenceTensor> tensors_;
};

/// The relative error to expect of a tensor's reduced gradient, and of an update made from it.
double precision_of(const Scenario& scenario, const TensorCase& tensor) {
  const auto allowance = [](DType type) {
    return epsilon_of(type) * (size_of(type) == 2 ? 2 : 100);
  };
  double precision = std::max(allowance(tensor.gradient_type()), 1e-12);
  if (scenario.replica.compress != Compression::none) {
    const DType wire = scenario.replica.compress == Compression::bf16 ? bf16 : f16;
    precision = std::max(precision, 2 * allowance(wire));
  }
  return precision;
}

double precision_of_norm(const Scenario& scenario) {
  double precision = 0;
  for (const TensorCase& tensor : scenario.tensors) {
    precision = std::max(precision, precision_of(scenario, tensor));
  }
  return precision;
}

Verdict step_matches(const StepResult& actual, const StepResult& expected, double precision) {
  const auto close = [](double a, double b, double tolerance) {
    return a == b || std::abs(a - b) <= tolerance * std::abs(b);
  };
  const double exact = std::min(precision, 1e-12);
  if (actual.idle == expected.idle && actual.nonfinite == expected.nonfinite &&
      close(actual.weight, expected.weight, exact) && close(actual.loss, expected.loss, exact) &&
      (expected.nonfinite >= 0 || close(actual.norm, expected.norm, precision))) {
    return true;
  }
  const auto text = [](const StepResult& step) {
    return fmt::format("loss={} weight={} norm={} idle={} nonfinite={}", step.loss, step.weight,
                       step.norm, step.idle, step.nonfinite);
  };
  return failure(fmt::format("{} instead of {}", text(actual), text(expected)));
}

Verdict values_match(const Scenario& scenario, TensorId id, const Numbers& actual,
                     const ReferenceTensor& tensor) {
  const Numbers expected = tensor.values();
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  const TensorCase& spec = scenario.tensor(id);
  const double precision =
      scenario.optimizer.clip > 0 ? precision_of_norm(scenario) : precision_of(scenario, spec);
  // A master is rounded at each update, and a 16-bit value once from its master.
  const double rounding = tensor.updates * epsilon_of(spec.type == f64 ? f64 : f32) +
                          (tensor.updates > 0 ? epsilon_of(spec.type) / 2 : 0);
  return near(actual, expected, precision * tensor.travel + rounding * largest);
}

Verdict failure_in(const char* what, std::int64_t index, const Verdict& cause) {
  Verdict verdict(false);
  verdict.message() << what << " " << index << ": " << cause.message();
  return verdict;
}

}  // namespace

Outcome reference_outcome(const Scenario& scenario) {
  Reference reference(scenario);
  Outcome outcome;
  for (int step = 0; step < scenario.steps; ++step) {
    outcome.skipped += outcome.steps.emplace_back(reference.step(step)).nonfinite >= 0 ? 1 : 0;
  }
  for (TensorId id = 0; id < scenario.size(); ++id) {
    outcome.values.push_back(reference.tensor(id).values());
  }
  return outcome;
}

Verdict matches_reference(const Scenario& scenario, const Outcome& outcome) {
  Reference reference(scenario);
  const int first_recorded = scenario.steps - static_cast<int>(outcome.steps.size());
  std::int64_t skipped = 0;
  for (int step = 0; step < scenario.steps; ++step) {
    const StepResult expected = reference.step(step);
    skipped += expected.nonfinite >= 0 ? 1 : 0;
    if (step < first_recorded) continue;
    const StepResult& actual = outcome.steps[static_cast<std::size_t>(step - first_recorded)];
    const Verdict verdict = step_matches(actual, expected, precision_of_norm(scenario));
    if (!verdict) return failure_in("step", step, verdict);
  }
  if (outcome.skipped != skipped) {
    return failure(fmt::format("{} steps were skipped instead of {}", outcome.skipped, skipped));
  }
  for (TensorId id = 0; id < scenario.size(); ++id) {
    const Numbers& actual = outcome.values.at(static_cast<std::size_t>(id));
    const Verdict verdict = values_match(scenario, id, actual, reference.tensor(id));
    if (!verdict) return failure_in("tensor", id, verdict);
  }
  return true;
}

Verdict identical(const Outcome& actual, const Outcome& expected) {
  for (std::size_t back = std::min(actual.steps.size(), expected.steps.size()); back > 0; --back) {
    const Verdict verdict = step_matches(actual.steps[actual.steps.size() - back],
                                         expected.steps[expected.steps.size() - back], 0);
    if (!verdict) return failure_in("step", -static_cast<std::int64_t>(back), verdict);
  }
  for (std::size_t id = 0; id < expected.values.size(); ++id) {
    Verdict verdict = equal(actual.values.at(id), expected.values[id]);
    if (verdict && encode(f64, actual.values[id]) != encode(f64, expected.values[id])) {
      verdict = failure("a zero has the other sign");
    }
    if (!verdict) return failure_in("tensor", static_cast<std::int64_t>(id), verdict);
  }
  return actual.skipped == expected.skipped ? Verdict(true) : failure("other steps were skipped");
}

}  // namespace lockstep::test
