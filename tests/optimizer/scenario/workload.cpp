#include "optimizer/scenario/workload.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/array.hpp"
#include "support/dice.hpp"

namespace lockstep::test {
namespace {

/// Keeps the draws for different purposes apart.
enum class Topic : std::uint8_t { values, grains, weight, loss, gradient, sign, cuts };

/// Every grain of a step pushes an element the same way, so a sum's relative error stays small.
double tame_gradient(Dice& dice, std::uint64_t signs, std::int64_t element) {
  return ((signs >> (element % 29)) % 2 == 0 ? 1 : -1) * dice.uniform(0.25, 1);
}

double wild_gradient(Dice& dice, DType type) {
  const int range = type == f16 ? 4 : 20;
  const double fraction = dice.uniform(-1, 1);
  return std::ldexp(fraction, dice.between(-range, range));
}

}  // namespace

Numbers initial_values(const Scenario& scenario, TensorId id) {
  Dice dice(scenario.seed, Topic::values, id);
  const TensorCase& tensor = scenario.tensor(id);
  return tabulate(tensor.count(),
                  [&](std::int64_t) { return round_to(tensor.type, dice.uniform(-0.5, 0.5)); });
}

int grain_count(const Scenario& scenario, int step) {
  return Dice(scenario.seed, Topic::grains, step)
      .between(scenario.fewest_grains, scenario.most_grains);
}

double grain_weight(const Scenario& scenario, int step, int grain) {
  return Dice(scenario.seed, Topic::weight, step, grain).uniform(0.5, 3);
}

double grain_loss(const Scenario& scenario, int step, int grain) {
  Dice dice(scenario.seed, Topic::loss, step, grain);
  return scenario.cancelling ? wild_gradient(dice, f64) : dice.uniform(0.1, 5);
}

std::optional<Contribution> contribution(const Scenario& scenario, int step, int grain,
                                         TensorId id) {
  const TensorCase& tensor = scenario.tensor(id);
  Dice dice(scenario.seed, Topic::gradient, step, grain, id);
  if (step < tensor.frozen_until || !dice.chance(tensor.use_rate)) return std::nullopt;

  Contribution result;
  std::int64_t count = tensor.count();
  std::int64_t width = count;
  if (tensor.table) {
    // Half of the draws come from three popular rows, so that ranks and grains collide.
    const int last = static_cast<int>(tensor.shape.front()) - 1;
    result.rows = tabulate(dice.between(1, rows_per_grain), [&](std::int64_t) {
      return last - dice.between(0, dice.chance(0.5) ? std::min(last, 2) : last);
    });
    width = count / tensor.shape.front();
    count = width * std::ssize(result.rows);
  }
  const auto signs =
      static_cast<std::uint64_t>(Dice(scenario.seed, Topic::sign, step, id).between(0, 1 << 30));
  const DType type = tensor.gradient_type();
  result.values = tabulate(count, [&](std::int64_t i) {
    return round_to(type, scenario.cancelling ? wild_gradient(dice, tensor.type)
                                              : tame_gradient(dice, signs, i % width));
  });
  if (step == scenario.poisoned_step && id == scenario.poisoned_tensor && count > 0 &&
      grain == grain_count(scenario, step) - 1) {
    const double poison = dice.pick({std::nan(""), -std::numeric_limits<double>::infinity()});
    result.values[static_cast<std::size_t>(dice.between(0, static_cast<int>(count) - 1))] = poison;
  }
  return result;
}

std::vector<int> deal_grains(const Scenario& scenario, int step, int ranks) {
  Dice dice(scenario.seed, Topic::cuts, step, ranks);
  const int grains = grain_count(scenario, step);
  std::vector<int> cuts = {0, grains};
  while (std::ssize(cuts) <= ranks) cuts.push_back(dice.between(0, grains));
  std::ranges::sort(cuts);
  return cuts;
}

}  // namespace lockstep::test
