#include "optimizer/scenario/trainer.hpp"

#include <fmt/format.h>

#include <lockstep/checkpoints.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string_view>
#include <utility>

#include "optimizer/scenario/reference.hpp"
#include "optimizer/scenario/workload.hpp"
#include "support/dice.hpp"
#include "support/test.hpp"

namespace lockstep::test {
namespace {

ReplicaOptions on_stream(ReplicaOptions options, Stream stream) {
  options.stream = stream;
  return options;
}

/// The rules that some tensor has, in order.
std::vector<int> groups_in_use(const Scenario& scenario) {
  std::vector<int> groups;
  for (int group = 0; group < std::ssize(scenario.rules); ++group) {
    if (std::ranges::count(scenario.tensors, group, &TensorCase::group) > 0)
      groups.push_back(group);
  }
  return groups;
}

std::vector<Group> make_groups(const Scenario& scenario) {
  std::vector<Group> groups;
  for (const int index : groups_in_use(scenario)) {
    const AnyRule& rule = scenario.rules[static_cast<std::size_t>(index)];
    Group group{std::visit([](const auto& known) { return Rule(known); }, rule)};
    for (TensorId id = 0; id < scenario.size(); ++id) {
      if (scenario.tensor(id).group == index) group.tensors.push_back(id);
    }
    groups.push_back(std::move(group));
  }
  return groups;
}

std::uint64_t fingerprint(const Outcome& outcome) {
  Numbers all;
  for (const Numbers& values : outcome.values) all.insert(all.end(), values.begin(), values.end());
  for (const StepResult& step : outcome.steps) {
    all.insert(all.end(), {step.loss, step.weight, step.nonfinite < 0 ? step.norm : step.nonfinite,
                           step.idle ? 1.0 : 0.0});
  }
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(all.data()), all.size() * sizeof(double)});
}

class Trainer {
 public:
  /// Collective.
  Trainer(Team& team, Scenario scenario);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  [[nodiscard]] Replica& model() { return model_; }
  [[nodiscard]] Optimizer& optimizer() { return optimizer_; }

  /// Collective. Sets the values on one rank, and replicates them.
  void initialise();
  /// Collective. Steps until the optimizer has counted `steps`.
  Outcome run_until(int steps);

 private:
  std::vector<Tensor> declare_tensors();
  void run_step(int step);
  void run_grain(int step, int grain, bool last);
  void hand_over(TensorId id, Numbers gradient);
  /// Spoils what was handed over, as its next user would, and frees it.
  void take_back();

  Team* team_;
  Scenario scenario_;
  std::shared_ptr<CUstream_st> stream_;
  std::vector<Array> adopted_;
  std::vector<std::pair<Array, DType>> handed_over_;
  Replica model_;
  Optimizer optimizer_;
  Tensors tensors_;
  std::vector<StepResult> results_;
};

Trainer::Trainer(Team& team, Scenario scenario)
    : team_(&team),
      scenario_(std::move(scenario)),
      stream_(scenario_.seed % 2 == 0 ? nullptr : make_stream(team)),
      model_(team, declare_tensors(), on_stream(scenario_.replica, stream_.get())),
      optimizer_(model_, make_groups(scenario_), scenario_.optimizer),
      tensors_(team, model_) {}

std::vector<Tensor> Trainer::declare_tensors() {
  const auto adopt = [this](DType type, std::int64_t count) {
    return adopted_.emplace_back(*team_, type, filled(count, 7)).data();
  };
  std::vector<Tensor> tensors;
  for (const TensorCase& spec : scenario_.tensors) {
    const std::string name = fmt::format("t{}", tensors.size());
    const std::int64_t max_rows = std::int64_t{rows_per_grain} * scenario_.most_grains;
    Tensor tensor = spec.table ? table(name, spec.type, spec.shape, max_rows)
                               : parameter(name, spec.type, spec.shape).uses(spec.uses);
    if (spec.wide_gradient) tensor = tensor.gradient_as(f32);
    if (spec.frozen_until > 0) tensor = tensor.frozen();
    if (spec.adopted) tensor = tensor.at(adopt(spec.type, spec.count()));
    if (spec.adopted && !spec.table)
      tensor = tensor.gradient_at(adopt(spec.gradient_type(), spec.count()));
    tensors.push_back(tensor);
  }
  return tensors;
}

void Trainer::initialise() {
  const int root = Dice(scenario_.seed).between(0, team_->size() - 1);
  for (TensorId id = 0; id < scenario_.size() && team_->rank() == root; ++id) {
    tensors_.set_values(id, initial_values(scenario_, id));
  }
  model_.replicate(root);
}

Outcome Trainer::run_until(int steps) {
  for (auto step = static_cast<int>(optimizer_.steps()); step < steps; ++step) run_step(step);
  Outcome outcome{.values = {}, .steps = results_, .skipped = model_.skipped_steps()};
  for (TensorId id = 0; id < scenario_.size(); ++id) outcome.values.push_back(tensors_.values(id));
  for (const Array& array : adopted_) (void)array.numbers(stream_.get());  // Checks its guards.
  return outcome;
}

void Trainer::run_step(int step) {
  for (TensorId id = 0; id < scenario_.size(); ++id) {
    const int frozen_until = scenario_.tensor(id).frozen_until;
    if (frozen_until > 0 && step >= frozen_until) model_.freeze(id, false);
  }
  if (scenario_.rate_decay != 1) {
    for (int place = 0; const int group : groups_in_use(scenario_)) {
      optimizer_.set_lr(place++, scenario_.rate(group, step));
    }
  }
  const std::vector<int> cuts = deal_grains(scenario_, step, team_->size());
  const auto run = cuts.begin() + team_->rank();
  for (int grain = run[0]; grain < run[1]; ++grain) run_grain(step, grain, grain + 1 == run[1]);
  if (scenario_.explicit_finish) model_.finish();
  optimizer_.step();
  take_back();
  results_.push_back({model_.loss(), model_.weight(), model_.gradient_norm(), model_.idle(),
                      model_.nonfinite_tensor()});
}

void Trainer::run_grain(int step, int grain, bool last) {
  const double weight = grain_weight(scenario_, step, grain);
  const bool weight_comes_late = grain % 2 == 1;
  model_.begin({.index = grain, .weight = weight_comes_late ? 99 : weight, .last = last});
  take_back();
  if (weight_comes_late) model_.set_weight(weight);
  model_.add_loss(grain_loss(scenario_, step, grain));

  std::vector<TensorId> order(scenario_.tensors.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (scenario_.shuffled) Dice(step, grain, team_->rank()).shuffle(order);
  for (const TensorId id : order) {
    std::optional<Contribution> part = contribution(scenario_, step, grain, id);
    const TensorCase& spec = scenario_.tensor(id);
    // A backward pass need not know what is frozen.
    if (step < spec.frozen_until && !spec.table) tensors_.add(id, filled(spec.count(), 3));
    if (!part) continue;
    for (double& value : part->values) value /= spec.uses;
    for (int use = 0; use < spec.uses; ++use) {
      if (!spec.table &&
          Dice(scenario_.seed, step, grain, id, use).chance(scenario_.hand_over_rate)) {
        hand_over(id, part->values);
        continue;
      }
      if (spec.table) {
        tensors_.add_rows(id, part->rows, part->values);
      } else {
        tensors_.add(id, part->values);
      }
      model_.ready(id);
    }
  }
}

void Trainer::hand_over(TensorId id, Numbers gradient) {
  const double scale = tensors_.loss_scale();
  for (double& value : gradient) value *= scale;
  const DType type = scenario_.tensor(id).gradient_type();
  const Array& array = handed_over_.emplace_back(Array(*team_, type, gradient), type).first;
  model_.hand_over(id, array.data());
}

void Trainer::take_back() {
  for (const auto& [array, type] : std::exchange(handed_over_, {})) {
    store(*team_, array.data(), type, filled(array.count(), std::nan("")), stream_.get());
    (void)array.numbers(stream_.get());  // Checks its guards.
  }
}

}  // namespace

std::vector<std::uint64_t> seeds(int count) {
  const bool slow = (on_gpu() && size() > 1) || std::getenv("TEST_SANITIZED") != nullptr;
  if (slow) count = (count + 4) / 5;
  if (const char* rounds = std::getenv("TEST_ROUNDS")) count *= std::stoi(rounds);
  std::vector<std::uint64_t> all(static_cast<std::size_t>(count));
  std::iota(all.begin(), all.end(), 100'000 * size());
  return all;
}

Outcome train(Team& team, const Scenario& scenario) {
  Trainer trainer(team, scenario);
  trainer.initialise();
  return trainer.run_until(scenario.steps);
}

Outcome run_leg(Team& team, const Scenario& scenario, const std::string& folder, int steps) {
  Trainer trainer(team, scenario);
  Checkpoints checkpoints(team, folder);
  checkpoints.track(trainer.model(), trainer.optimizer());
  if (!checkpoints.restore()) trainer.initialise();
  Outcome outcome = trainer.run_until(steps);
  checkpoints.save(steps);
  checkpoints.wait();
  return outcome;
}

Verdict is_correct(Team& team, const Scenario& scenario, const Outcome& outcome) {
  const std::uint64_t mine = fingerprint(outcome);
  std::uint64_t roots = mine;
  team.broadcast(&roots, 1);
  Verdict verdict = true;
  if (team.rank() == 0) verdict = matches_reference(scenario, outcome);
  if (mine != roots) verdict = failure("this rank's results differ from rank 0's");
  if (!verdict) verdict.message() << "\non " << team.size() << " ranks with " << describe(scenario);
  return verdict;
}

}  // namespace lockstep::test
