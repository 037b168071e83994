#include "optimizer/groups.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/access.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

void check_options(const OptimizerOptions& options) {
  require_known(options.shard, Sharding::on, "choice of sharding");
  check_clip(options.clip);
  require_fraction(options.ema, "the decay ema");
  require(options.skip_above >= 0, "skip_above must not be negative, but is {}",
          options.skip_above);
}

/// Checkpoints have a slot's name as it is, beside the library's own slots.
void check_custom_rule(const CustomRule& rule) {
  require(rule.update != nullptr, "a custom rule needs its update function");
  const auto is_plain = [](char c) {
    return c == '_' || (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  };
  for (const std::string& slot : rule.slots) {
    check_name(slot);
    require(std::ranges::all_of(slot, is_plain),
            "a slot's name is made of letters, digits and underscores, unlike \"{}\"", slot);
    require(slot != step_slot && slot != master_slot && slot != average_slot,
            "the library has a slot \"{}\" itself. Choose another name.", slot);
    require(std::ranges::count(rule.slots, slot) == 1, "the slot \"{}\" is listed twice", slot);
  }
}

std::vector<std::string> slot_names(const RuleState& rule) {
  if (rule.settings.rule == callers_rule) return rule.custom.slots;
  const std::span<const char* const> names = AllRules::slots(rule.settings);
  return {names.begin(), names.end()};
}

std::vector<int> assign_groups(const Model& model, const std::vector<Group>& groups) {
  std::vector<int> group_of(model.storage.size(), -1);
  int for_the_rest = -1;
  for (int group = 0; group < std::ssize(groups); ++group) {
    if (groups[group].tensors.empty()) {
      require(for_the_rest < 0, "groups {} and {} both list no tensors; only one may take the rest",
              for_the_rest, group);
      for_the_rest = group;
    }
    for (const TensorId id : groups[group].tensors) {
      const TensorSpec& spec = *model.at(id).spec;
      require(spec.trained(), "\"{}\" is not trained, so it cannot be in a group", spec.name);
      require(group_of[id] < 0, "\"{}\" is listed twice, in groups {} and {}", spec.name,
              group_of[id], group);
      group_of[id] = group;
    }
  }
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    if (!model.storage[id].spec->trained() || group_of[id] >= 0) continue;
    require(for_the_rest >= 0, "\"{}\" is in no group. List it, or add a group that lists nothing.",
            model.name(id));
    group_of[id] = for_the_rest;
  }
  return group_of;
}

void check_table(const Hyperparameters& rule, std::string_view name) {
  if (rule.rule == callers_rule) {
    fail(ErrorCode::unsupported,
         "the table \"{}\" and a custom rule do not compose, since that takes dense gradients. "
         "Give the table a group of its own.",
         name);
  }
  const bool suits = AllRules::suits_tables(rule);
  if (suits && rule.weight_decay == 0) return;
  fail(ErrorCode::unsupported,
       "the table \"{}\" and {} do not compose, since that would change every row in every step. "
       "Give the table a group of its own without it.",
       name, suits ? "weight_decay" : AllRules::describe(rule));
}

}  // namespace

Groups::Groups(const Model& model, const std::vector<Group>& groups,
               const OptimizerOptions& options)
    : first_table_(groups.size()) {
  model.team.agreement().agree([&] {
    check_options(options);
    require(!groups.empty(), "an optimizer needs at least one group");
    for (const Group& group : groups) {
      const RuleState& rule = *Access::state(group.rule);
      if (rule.settings.rule == callers_rule) check_custom_rule(rule.custom);
      rules.push_back(rule.settings);
      custom.push_back(rule.custom);
      slots_.push_back(slot_names(rule));
    }
    group_of = assign_groups(model, groups);
    for (TensorId id = model.storage.size() - 1; id >= 0; --id) {
      if (model.storage[id].spec->kind == TensorKind::table)
        first_table_[group_of[id]] = model.name(id);
    }
    for (int group = 0; group < std::ssize(rules); ++group) check(group, rules[group]);
  });
  require_same(model.team.agreement(), model, options);
}

void Groups::check(int group, const Hyperparameters& rule) const {
  require_not_negative(rule.lr, "the learning rate lr");
  require_not_negative(rule.eps, "eps");
  require_not_negative(rule.weight_decay, "weight_decay");
  if (rule.rule != callers_rule) AllRules::check(rule);
  if (!first_table_[group].empty()) check_table(rule, first_table_[group]);
}

void Groups::require_same(Agreement& agreement, const Model& model,
                          const OptimizerOptions& options) const {
  constexpr std::string_view remedy = "Every rank must make the same optimizer.";
  static constexpr std::array shardings = {"automatic", "off", "on"};
  agreement.require_same("the optimizer's option shard", shardings[static_cast<int>(options.shard)],
                         remedy);
  for (const auto& [name, value] : {std::pair{"clip", options.clip},
                                    {"ema", options.ema},
                                    {"skip_above", options.skip_above}}) {
    agreement.require_same(fmt::format("the optimizer's option {}", name), fmt::to_string(value),
                           remedy);
  }
  std::vector<std::string> descriptions;
  for (std::size_t group = 0; group < rules.size(); ++group) {
    std::string& text = descriptions.emplace_back(
        fmt::format("{} at lr {}", describe_rule(rules[group]), rules[group].lr));
    if (!custom[group].slots.empty())
      text += fmt::format(" with the slots {}", fmt::join(custom[group].slots, ", "));
  }
  agreement.require_same("the optimizer's rules",
                         fmt::format("{}", fmt::join(descriptions, " and ")), remedy);
  const std::vector<std::uint64_t> numbers(group_of.begin(), group_of.end());
  if (const auto id = static_cast<TensorId>(agreement.first_difference(numbers)); id >= 0) {
    agreement.require_same(fmt::format("the group of \"{}\"", model.name(id)),
                           fmt::format("group {}", group_of[id]), remedy);
  }
}

std::string describe_rule(const Hyperparameters& rule) {
  return rule.rule == callers_rule ? fmt::format("CustomRule(weight_decay {})", rule.weight_decay)
                                   : AllRules::describe(rule);
}

void check_clip(double clip) { require(clip >= 0, "clip must not be negative, but is {}", clip); }

}  // namespace lockstep::detail::inline optimizer
