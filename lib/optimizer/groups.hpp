// An optimizer's rules, and which tensor follows which.
#pragma once

#include <lockstep/optimizer.hpp>

#include "base/saveable.hpp"
#include "model/model.hpp"
#include "optimizer/rules/all.hpp"

namespace lockstep::detail::inline optimizer {

/// The slots that the library keeps beside those of a rule, together with `average_slot`.
inline constexpr std::string_view step_slot = "step", master_slot = "master";

/// What stands behind a `Rule`.
struct RuleState {
  Hyperparameters settings;
  CustomRule custom = {};  ///< If `settings.rule` is `callers_rule`.
};

/// The groups as the optimizer was made with them.
class Groups {
 public:
  /// Collective. Throws on every rank unless all have the same valid groups and options.
  Groups(const Model& model, const std::vector<Group>& groups, const OptimizerOptions& options);

  [[nodiscard]] const Hyperparameters& rule_of(TensorId id) const { return rules[group_of[id]]; }
  [[nodiscard]] const std::vector<std::string>& slots_of(TensorId id) const {
    return slots_[group_of[id]];
  }
  /// Whether a tensor follows a rule of the caller's.
  [[nodiscard]] bool is_custom(TensorId id) const {
    return group_of[id] >= 0 && rule_of(id).rule == callers_rule;
  }
  [[nodiscard]] bool any_custom() const {
    return std::ranges::count(rules, callers_rule, &Hyperparameters::rule) > 0;
  }
  /// Refuses settings that are not valid, or that do not suit a table in the group.
  void check(int group, const Hyperparameters& rule) const;

  std::vector<Hyperparameters> rules;
  std::vector<CustomRule> custom;  ///< For each group; empty for one with a rule of the library's.
  std::vector<int> group_of;       ///< For each tensor; -1 for one that is not trained.

 private:
  void require_same(Agreement& agreement, const Model& model,
                    const OptimizerOptions& options) const;

  std::vector<std::vector<std::string>> slots_;  ///< For each group.
  std::vector<std::string> first_table_;         ///< The name of each group's, or empty.
};

/// A rule with all of its settings but the rate.
std::string describe_rule(const Hyperparameters& rule);
void check_clip(double clip);

}  // namespace lockstep::detail::inline optimizer
