#include "optimizer/scenario/scenario.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "support/dice.hpp"

namespace lockstep::test {
namespace {

/// A large `eps` keeps the adaptive rules well conditioned where weight decay cancels a gradient.
AnyRule draw_rule(Dice& dice, bool for_table) {
  const double lr = dice.uniform(0.02, 0.1);
  const double decay = for_table ? 0 : dice.pick({0.0, 0.05});
  const double momentum = for_table ? 0 : dice.pick({0.0, 0.9});
  const double beta1 = dice.pick({0.5, 0.9});
  const double beta2 = dice.pick({0.9, 0.999});
  const double eps = 0.01;
  return dice.pick<AnyRule>({SGD{lr, momentum, momentum > 0 && dice.chance(0.5), decay},
                             Adam{lr, beta1, beta2, eps, decay},
                             AdamW{lr, beta1, beta2, eps, decay}, Adagrad{lr, eps, decay}});
}

/// Mostly small; now and then empty, a scalar, or around a multiple of the library's block.
Shape draw_shape(Dice& dice) {
  if (dice.chance(0.2)) return {std::int64_t{16384} * dice.between(1, 3) + dice.between(-1, 1)};
  Shape shape(static_cast<std::size_t>(dice.between(0, 3)));
  for (std::int64_t& extent : shape) extent = dice.between(0, 17);
  return shape;
}

constexpr int table_group = 2;

TensorCase draw_tensor(Dice& dice, bool mixed) {
  TensorCase tensor;
  tensor.type = mixed ? dice.pick({f16, bf16, f32, f64}) : f32;
  tensor.table = dice.chance(0.2);
  tensor.shape =
      tensor.table ? Shape{dice.pick({1, 5, 40, 700}), dice.between(1, 33)} : draw_shape(dice);
  tensor.wide_gradient = size_of(tensor.type) == 2 && dice.chance(0.5);
  tensor.adopted = dice.chance(0.3);
  tensor.uses = !tensor.table && dice.chance(0.15) ? 2 : 1;
  tensor.group = tensor.table ? table_group : dice.between(0, table_group);
  tensor.frozen_until = dice.chance(0.15) ? dice.between(1, 5) : 0;
  tensor.use_rate = dice.pick({1.0, 1.0, 0.7, 0.2});
  return tensor;
}

ReplicaOptions draw_options(Dice& dice, bool has_f16) {
  ReplicaOptions options;
  options.grain = dice.pick({Reduction::sum, Reduction::mean});
  options.result = dice.chance(0.25) ? Reduction::sum : Reduction::mean;
  options.reproducible = dice.chance(0.25);
  if (!options.reproducible && dice.chance(0.3)) {
    options.compress = dice.pick({Compression::bf16, Compression::fp16});
    options.error_feedback = dice.chance(0.5);
  }
  options.overlap = dice.chance(0.8);
  options.bucket_bytes = dice.pick({0, 64, 4096, 100'000});
  if (has_f16 || dice.chance(0.1)) {
    options.loss_scale = 16;  // Low enough that only poison overflows.
    options.loss_scale_interval = 2;
  }
  return options;
}

std::string describe(const TensorCase& tensor) {
  return fmt::format("{}[{}]{}{}{} uses={} group={} frozen_until={} use_rate={}",
                     name_of(tensor.type), fmt::join(tensor.shape, ","),
                     tensor.table ? " table" : "", tensor.wide_gradient ? " wide" : "",
                     tensor.adopted ? " adopted" : "", tensor.uses, tensor.group,
                     tensor.frozen_until, tensor.use_rate);
}

}  // namespace

std::int64_t TensorCase::count() const {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

const TensorCase& Scenario::tensor(TensorId id) const {
  return tensors.at(static_cast<std::size_t>(id));
}

double Scenario::rate(int group, int step) const {
  const AnyRule& rule = rules.at(static_cast<std::size_t>(group));
  return std::visit([](const auto& known) { return known.lr; }, rule) * std::pow(rate_decay, step);
}

Scenario draw_scenario(std::uint64_t seed) {
  Dice dice(seed);
  Scenario scenario{.seed = seed};
  const bool mixed = dice.chance(0.6);
  scenario.tensors.resize(static_cast<std::size_t>(dice.between(1, 7)));
  for (TensorCase& tensor : scenario.tensors) tensor = draw_tensor(dice, mixed);
  scenario.rules = {draw_rule(dice, false), draw_rule(dice, false), draw_rule(dice, true)};
  scenario.replica =
      draw_options(dice, std::ranges::count(scenario.tensors, f16, &TensorCase::type) > 0);
  scenario.optimizer.shard = dice.pick({Sharding::automatic, Sharding::off, Sharding::on});
  scenario.optimizer.clip = dice.pick({0.0, 0.0, 3.0, 50.0});
  scenario.fewest_grains = dice.chance(0.2) ? 0 : 1;
  scenario.most_grains = dice.pick({1, 3, 7});
  scenario.rate_decay = dice.pick({1.0, 0.8});
  scenario.shuffled = dice.chance(0.5);
  scenario.explicit_finish = dice.chance(0.25);
  scenario.poisoned_step = dice.chance(0.3) ? dice.between(0, scenario.steps - 1) : -1;
  scenario.poisoned_tensor = dice.between(0, scenario.size() - 1);
  scenario.hand_over_rate = dice.pick({0.0, 0.5, 1.0});
  return scenario;
}

std::string describe(const Scenario& scenario) {
  constexpr std::array rule_names = {"SGD", "Adam", "AdamW", "Adagrad"};
  const ReplicaOptions& options = scenario.replica;
  std::string text = fmt::format(
      "seed={} grain={} result={} compress={} error_feedback={} reproducible={} overlap={} "
      "bucket={} loss_scale={} shard={} clip={} grains={}-{} shuffled={} explicit_finish={} "
      "hand_over_rate={} poisoned_step={} rules:",
      scenario.seed, fmt::underlying(options.grain), fmt::underlying(options.result),
      fmt::underlying(options.compress), options.error_feedback, options.reproducible,
      options.overlap, options.bucket_bytes, options.loss_scale,
      fmt::underlying(scenario.optimizer.shard), scenario.optimizer.clip, scenario.fewest_grains,
      scenario.most_grains, scenario.shuffled, scenario.explicit_finish, scenario.hand_over_rate,
      scenario.poisoned_step);
  for (const AnyRule& rule : scenario.rules)
    text += fmt::format(" {}", rule_names.at(rule.index()));
  for (const TensorCase& tensor : scenario.tensors) text += "\n  " + describe(tensor);
  return text;
}

}  // namespace lockstep::test
