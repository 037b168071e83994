// A training run described by data. Its gradients come from a seed rather than from a model, so
// the library and a reference see the same ones, however the ranks share them out.
#pragma once

#include <lockstep/optimizer.hpp>

#include <string>
#include <variant>

#include "support/rounding.hpp"

namespace lockstep::test {

using AnyRule = std::variant<SGD, Adam, AdamW, Adagrad>;

struct TensorCase {
  DType type = f32;
  Shape shape = {};
  bool table = false;
  bool wide_gradient = false;  ///< f32 gradients for a 16-bit tensor.
  bool adopted = false;        ///< Values and gradient are the caller's, and unaligned.
  int uses = 1;
  int group = 0;
  int frozen_until = 0;  ///< The first step that trains it.
  double use_rate = 1;   ///< The chance that a grain has a gradient for it.

  [[nodiscard]] DType gradient_type() const { return wide_gradient ? f32 : type; }
  [[nodiscard]] std::int64_t count() const;
};

struct Scenario {
  std::uint64_t seed = 1;
  std::vector<TensorCase> tensors = {};
  std::vector<AnyRule> rules = {SGD{.lr = 0.1}};  ///< One for each group.
  ReplicaOptions replica = {};
  OptimizerOptions optimizer = {};
  int steps = 4;
  int fewest_grains = 1;  ///< In a global batch.
  int most_grains = 5;
  double rate_decay = 1;         ///< Multiplies every rate after each step.
  bool shuffled = false;         ///< Each rank makes tensors ready in an order of its own.
  bool explicit_finish = false;  ///< Calls `finish` before `step`.
  double hand_over_rate = 0;     ///< The chance that a gradient is handed over instead of added.
  bool cancelling = false;       ///< Gradients of wild size and either sign.
  int poisoned_step = -1;        ///< Its last grain has a NaN or an infinity...
  TensorId poisoned_tensor = 0;  ///< ...in this tensor.

  [[nodiscard]] int size() const { return static_cast<int>(tensors.size()); }
  [[nodiscard]] const TensorCase& tensor(TensorId id) const;
  [[nodiscard]] double rate(int group, int step) const;
};

/// Draws shapes, types, rules and options that compose.
Scenario draw_scenario(std::uint64_t seed);
std::string describe(const Scenario& scenario);

struct StepResult {
  double loss = 0;
  double weight = 0;
  double norm = 0;
  bool idle = false;
  TensorId nonfinite = -1;
};

struct Outcome {
  std::vector<Numbers> values;  ///< Each tensor's, after the last step.
  std::vector<StepResult> steps;
  std::int64_t skipped = 0;
};

}  // namespace lockstep::test
