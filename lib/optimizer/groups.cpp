#include "optimizer/groups.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/access.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

void check_rule(const Hyperparameters& rule) {
  check_rate(rule.lr);
  require_not_negative(rule.eps, "eps");
  require_not_negative(rule.weight_decay, "weight_decay");
  AllRules::check(rule);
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
  const bool suits = AllRules::suits_tables(rule);
  if (suits && rule.weight_decay == 0) return;
  fail(ErrorCode::unsupported,
       "the table \"{}\" and {} do not compose, since that would change every row in every step. "
       "Give the table a group of its own without it.",
       name, suits ? "weight_decay" : AllRules::describe(rule));
}

}  // namespace

Groups::Groups(const Model& model, const std::vector<Group>& groups,
               const OptimizerOptions& options) {
  Agreement& agreement = model.team.agreement();
  std::vector<std::string> descriptions;
  agreement.agree([&] {
    require_known(options.shard, Sharding::on, "choice of sharding");
    require(options.clip >= 0, "clip must not be negative, but is {}", options.clip);
    require(!groups.empty(), "an optimizer needs at least one group");
    for (const Group& group : groups) {
      check_rule(rules.emplace_back(*Access::state(group.rule)));
      descriptions.push_back(
          fmt::format("{} at lr {}", AllRules::describe(rules.back()), rules.back().lr));
    }
    group_of = assign_groups(model, groups);
    for (TensorId id = 0; id < model.storage.size(); ++id) {
      if (model.storage[id].spec->kind == TensorKind::table)
        check_table(rule_of(id), model.name(id));
    }
  });

  constexpr std::string_view remedy = "Every rank must make the same optimizer.";
  static constexpr std::array shardings = {"automatic", "off", "on"};
  agreement.require_same("the optimizer's option shard", shardings[static_cast<int>(options.shard)],
                         remedy);
  agreement.require_same("the optimizer's option clip", fmt::format("{}", options.clip), remedy);
  agreement.require_same("the optimizer's rules",
                         fmt::format("{}", fmt::join(descriptions, " and ")), remedy);
  const std::vector<std::uint64_t> numbers(group_of.begin(), group_of.end());
  if (const auto id = static_cast<TensorId>(agreement.first_difference(numbers)); id >= 0) {
    agreement.require_same(fmt::format("the group of \"{}\"", model.name(id)),
                           fmt::format("group {}", group_of[id]), remedy);
  }
}

std::vector<Groups::Settings> Groups::settings() const {
  std::vector<Settings> rows;
  rows.reserve(rules.size());
  for (const Hyperparameters& rule : rules) {
    rows.push_back({rule.beta1, rule.beta2, rule.eps, rule.weight_decay, rule.decoupled ? 1.0 : 0.0,
                    rule.nesterov ? 1.0 : 0.0});
  }
  return rows;
}

void Groups::warn_of_changes(const void* saved) const {
  const std::vector<Settings> rows = settings();
  for (std::size_t group = 0; group < rows.size(); ++group) {
    Settings row;
    std::memcpy(row.data(), advance(saved, group * sizeof row), sizeof row);
    if (row == rows[group]) continue;
    Hyperparameters before = rules[group];
    before.beta1 = row[0], before.beta2 = row[1], before.eps = row[2], before.weight_decay = row[3];
    before.decoupled = row[4] != 0, before.nesterov = row[5] != 0;
    warn(fmt::format("the optimizer's group {} was saved as {}, and goes on as {}", group,
                     AllRules::describe(before), AllRules::describe(rules[group])));
  }
}

void check_rate(double lr) { require_not_negative(lr, "the learning rate lr"); }

}  // namespace lockstep::detail::inline optimizer
