// An optimizer's rules, and which tensor follows which.
#pragma once

#include <lockstep/optimizer.hpp>

#include "model/model.hpp"
#include "optimizer/rules/all.hpp"

namespace lockstep::detail::inline optimizer {

struct Groups {
  /// Collective. Throws on every rank unless all have the same valid groups and options.
  Groups(const Model& model, const std::vector<Group>& groups, const OptimizerOptions& options);

  [[nodiscard]] const Hyperparameters& rule_of(TensorId id) const { return rules[group_of[id]]; }

  /// A row for each group, of all its settings but the rate.
  using Settings = std::array<double, 6>;
  [[nodiscard]] std::vector<Settings> settings() const;
  /// Warns of each group whose row in `saved` is another.
  void warn_of_changes(const void* saved) const;

  std::vector<Hyperparameters> rules;
  std::vector<int> group_of;  ///< For each tensor; -1 for one that is not trained.
};

/// Refuses a learning rate that is negative or not finite.
void check_rate(double lr);

}  // namespace lockstep::detail::inline optimizer
