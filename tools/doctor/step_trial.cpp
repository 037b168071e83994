#include "step_trial.hpp"

#include <algorithm>
#include <lockstep/error.hpp>

namespace lockstep::tools {
namespace {

/// The first also pays for connections and for fresh pages.
constexpr int steps = 3;

/// Gradients whose sums are exact in any order, even in bf16: at most 16 ranks add to an element,
/// each a whole number up to 13. Each tensor of each step is another window on one long sequence,
/// so data that is stale or misplaced gives a wrong result.
class Gradients {
 public:
  Gradients(const Team& team, const TestModel& shape)
      : ranks_(team.size()),
        turns_((ranks_ + 15) / 16),
        length_(shape.elements + TestModel::tensors + steps) {}

  [[nodiscard]] std::vector<float> of_rank(int rank) const {
    std::vector<float> sequence(length_);
    for (std::int64_t i = rank % turns_; i < length_; i += turns_) sequence[i] = term(rank, i);
    return sequence;
  }

  /// What subtracting the sums of all steps from zero leaves. Tensor `id` starts at element `id`.
  [[nodiscard]] std::vector<float> final_values() const {
    std::vector<float> cycle(period * turns_);
    for (std::int64_t i = 0; i < std::ssize(cycle); ++i) {
      for (std::int64_t place = i; place < i + steps; ++place) {
        for (std::int64_t rank = place % turns_; rank < ranks_; rank += turns_)
          cycle[i] -= term(rank, place);
      }
    }
    std::vector<float> values;
    while (std::ssize(values) < length_) values.insert(values.end(), cycle.begin(), cycle.end());
    return values;
  }

 private:
  static constexpr std::int64_t period = 251;

  static float term(std::int64_t rank, std::int64_t place) {
    return static_cast<float>(1 + (place + 7 * rank) % period % 13);
  }

  std::int64_t ranks_;
  std::int64_t turns_;  ///< A rank adds to one element in this many.
  std::int64_t length_;
};

/// The time from the first `ready` until the updated values are there.
double timed_step(Team& team, Replica& model, Optimizer& optimizer) {
  const double start = MPI_Wtime();
  for (TensorId id = model.size() - 1; id >= 0; --id) model.ready(id);
  optimizer.step();
  float updated = 0;
  team.copy(&updated, model.values(0), sizeof updated);
  return MPI_Wtime() - start;
}

void run(Team& team, const TestModel& shape, const StepMode& mode, StepTrial& trial) {
  Replica model(
      team, shape.parameters(),
      {.result = Reduction::sum, .compress = mode.compress, .reproducible = mode.reproducible});
  Optimizer optimizer(model, SGD{.lr = 1}, {.shard = mode.shard});
  const Gradients gradients(team, shape);
  const std::vector<float> mine = gradients.of_rank(team.rank());

  std::array<double, steps> seconds{};
  for (int step = 0; step < steps; ++step) {
    model.begin({.index = team.rank()});
    for (TensorId id = 0; id < model.size(); ++id) {
      team.copy(model.gradient(id), &mine[id + step], shape.tensor_bytes());
    }
    team.barrier();
    seconds[step] = timed_step(team, model, optimizer);
  }
  team.allreduce(seconds.data(), steps, Op::max);
  trial.seconds = std::ranges::min(seconds);

  const std::vector<float> expected = gradients.final_values();
  bool right = true;
  for (TensorId id = 0; id < model.size(); ++id) {
    right = right && shape.holds(team, model.values(id), &expected[id]);
  }
  trial.wrong_ranks = ranks_where(team, !right);
}

}  // namespace

StepTrial try_steps(Team& team, const TestModel& shape, const StepMode& mode) {
  StepTrial trial{.mode = mode.name, .bytes = TestModel::tensors * shape.tensor_bytes()};
  try {
    run(team, shape, mode, trial);
  } catch (const Error& error) {
    trial.error = error.message();
    team.fail(trial.error);
  }
  return trial;
}

}  // namespace lockstep::tools
