#pragma once

#include <span>

#include "optimizer/rules/adagrad.hpp"
#include "optimizer/rules/amsgrad.hpp"
#include "optimizer/rules/sgd.hpp"

namespace lockstep::detail::inline optimizer {

template <class... Rules>
struct RuleList {
  static constexpr int size = sizeof...(Rules);
  static constexpr std::size_t max_slots = std::max({Rules::slots.size()...});

  template <class Wanted>
  static constexpr int index_of() {
    constexpr std::array matches = {std::is_same_v<Wanted, Rules>...};
    return static_cast<int>(std::find(matches.begin(), matches.end(), true) - matches.begin());
  }

  /// Calls `action.operator()<R>()` with the rule at `index`.
  template <class Action>
  LOCKSTEP_HOST_DEVICE static void with(int index, Action action) {
    ((index-- == 0 ? action.template operator()<Rules>() : void()), ...);
  }

  static bool suits_tables(const Hyperparameters& settings) {
    return std::array{Rules::suits_tables...}[settings.rule];
  }
  static Smoothing smoothing(const Hyperparameters& settings) {
    if (settings.rule == callers_rule) return Smoothing::none;
    return std::array{Rules::smoothing...}[settings.rule];
  }
  static void check(const Hyperparameters& settings) {
    std::array{Rules::check...}[settings.rule](settings);
  }
  static std::string describe(const Hyperparameters& settings) {
    return std::array{Rules::describe...}[settings.rule](settings);
  }
  static std::span<const char* const> slots(const Hyperparameters& settings) {
    return std::array{std::span<const char* const>(Rules::slots)...}[settings.rule];
  }
};

using AllRules = RuleList<SgdRule, MomentumRule, AdamRule, AmsGradRule, AdagradRule>;

}  // namespace lockstep::detail::inline optimizer
