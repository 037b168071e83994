#include "optimizer/tuning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/floating_point.hpp"
#include "base/hash.hpp"

namespace lockstep::detail::inline optimizer {
namespace {

std::array<double, 6> row_of(const Hyperparameters& rule) {
  return {rule.beta1,
          rule.beta2,
          rule.eps,
          rule.weight_decay,
          rule.decoupled ? 1.0 : 0.0,
          rule.nesterov ? 1.0 : 0.0};
}

Hyperparameters with_row(Hyperparameters rule, const std::array<double, 6>& row) {
  rule.beta1 = row[0], rule.beta2 = row[1], rule.eps = row[2], rule.weight_decay = row[3];
  rule.decoupled = row[4] != 0, rule.nesterov = row[5] != 0;
  return rule;
}

std::array<double, 4> row_of(const RateCurve& curve) {
  return {static_cast<double>(curve.kind), static_cast<double>(curve.warmup),
          static_cast<double>(curve.length), curve.factor};
}

RateCurve curve_in(const std::array<double, 4>& row) {
  return {static_cast<RateCurve::Kind>(row[0]), static_cast<std::int64_t>(row[1]),
          static_cast<std::int64_t>(row[2]), row[3]};
}

/// An infinite limit is saved as 0, which means the same. Infinity in a checkpoint is taken for a
/// sign that the run has diverged.
double finite_limit(double limit) { return std::isinf(limit) ? 0 : limit; }

bool has_betas(const Hyperparameters& rule) {
  return AllRules::smoothing(rule) == Smoothing::betas;
}

bool has_momentum(const Hyperparameters& rule) {
  return AllRules::smoothing(rule) == Smoothing::momentum;
}

/// A few items in full, and many as a hash.
template <class Items>
std::string list_briefly(const Items& items) {
  constexpr std::size_t max_shown = 4;
  const std::string all = fmt::format("{}", fmt::join(items, " and "));
  return items.size() <= max_shown ? all : fmt::format("hashed to {:x}", hash_text(all));
}

}  // namespace

Tuning::Tuning(const Model& model, const Groups& groups, const OptimizerOptions& options)
    : model_(model),
      groups_(groups),
      options_(options),
      rules_(groups.rules),
      common_{.max_norm = options.clip},
      record_{.rates = std::vector<double>(rules_.size()),
              .first_groups = std::vector<GroupRow>(rules_.size()),
              .groups = std::vector<GroupRow>(rules_.size())} {
  model.team.agreement().agree([&] {
    device_rules_ = {model.device(), rules_, "bookkeeping"};
    device_common_ = {model.device(), std::vector{common_}, "bookkeeping"};
  });
}

const Hyperparameters& Tuning::rule(int group) const {
  require(group >= 0 && group < std::ssize(rules_), "there is no group {}: the optimizer has {}",
          group, rules_.size());
  return rules_[group];
}

const std::string& Tuning::describe() const {
  if (description_) return *description_;
  std::vector<double> rates;
  std::vector<std::string> changed;
  for (std::size_t group = 0; group < rules_.size(); ++group) {
    rates.push_back(rules_[group].lr);
    if (row_of(rules_[group]) != row_of(groups_.rules[group]))
      changed.push_back(fmt::format("group {} as {}", group, describe_rule(rules_[group])));
  }
  std::string text = "lr " + list_briefly(rates);
  if (!changed.empty()) text += ", " + list_briefly(changed);
  if (common_.max_norm != options_.clip) text += fmt::format(", clip {}", common_.max_norm);
  if (common_.schedule.kind != RateCurve::none) text += ", " + common_.schedule.describe();
  return description_.emplace(std::move(text));
}

void Tuning::change(std::optional<int> group, const std::function<void(Hyperparameters&)>& edit) {
  if (group) std::ignore = rule(*group);
  // A program may set each of thousands of groups in every step, so this touches no other group.
  const int first = group.value_or(0);
  const auto kept = std::span(rules_).subspan(first, group ? 1 : rules_.size());
  std::vector<Hyperparameters> edited(kept.begin(), kept.end());
  for (int index = first; Hyperparameters & rule : edited) {
    edit(rule);
    groups_.check(index++, rule);
  }
  std::ranges::copy(edited, kept.begin());
  write_rules(first, kept);
}

void Tuning::set_rate(std::optional<int> group, double lr) {
  change(group, [&](Hyperparameters& rule) { rule.lr = lr; });
}

void Tuning::set_weight_decay(std::optional<int> group, double weight_decay) {
  change(group, [&](Hyperparameters& rule) { rule.weight_decay = weight_decay; });
}

void Tuning::set_betas(std::optional<int> group, double beta1, double beta2) {
  require(group ? has_betas(rule(*group)) : std::ranges::any_of(rules_, has_betas),
          "only Adam and AdamW have betas, and {} is neither",
          describe_rule(rule(group.value_or(0))));
  change(group, [&](Hyperparameters& rule) {
    if (has_betas(rule)) rule.beta1 = beta1, rule.beta2 = beta2;
  });
}

void Tuning::set_momentum(std::optional<int> group, double momentum) {
  require(group ? has_momentum(rule(*group)) : std::ranges::any_of(rules_, has_momentum),
          "only SGD that was made with a momentum has one to set, unlike {}",
          describe_rule(rule(group.value_or(0))));
  change(group, [&](Hyperparameters& rule) {
    if (has_momentum(rule)) rule.beta1 = momentum;
  });
}

void Tuning::set_clip(double clip) {
  check_clip(clip);
  common_.max_norm = clip;
  write_common();
}

void Tuning::set_schedule(const RateCurve& schedule) {
  schedule.check();
  if (first_schedule_.kind == RateCurve::none) first_schedule_ = schedule;
  common_.schedule = schedule;
  write_common();
}

bool Tuning::reduce_rates(double factor, double least) {
  bool any = false;
  change({}, [&](Hyperparameters& rule) {
    if (rule.lr <= least) return;
    rule.lr = std::max(in_default_arithmetic(std::multiplies<>(), rule.lr, factor), least);
    any = true;
  });
  return any;
}

void Tuning::write_rules(int first, std::span<const Hyperparameters> rules) {
  description_.reset();
  model_.kernels().write(device_rules_.data() + first, rules.data(), rules.size_bytes(),
                         model_.stream());
}

void Tuning::write_common() {
  description_.reset();
  model_.kernels().write(device_common_.data(), &common_, sizeof common_, model_.stream());
}

// What a checkpoint lacks stays in the record as it is written here, and so does not change.
void Tuning::add_saved_arrays(std::vector<SavedArray>& arrays) {
  const std::int64_t groups = std::ssize(rules_);
  for (std::int64_t group = 0; group < groups; ++group) {
    record_.rates[group] = rules_[group].lr;
    record_.first_groups[group] = row_of(groups_.rules[group]);
    record_.groups[group] = row_of(rules_[group]);
  }
  record_.first_options = {finite_limit(options_.clip), options_.ema,
                           finite_limit(options_.skip_above)};
  record_.clip = finite_limit(common_.max_norm);
  record_.first_schedule = row_of(first_schedule_);
  record_.schedule = row_of(common_.schedule);

  arrays.push_back(required_array("schedule", "lr", record_.rates.data(), {groups}));
  const auto add = [&](const char* name, double* data, const Shape& shape) {
    arrays.push_back(optional_array("hyperparameters", name, data, shape));
  };
  const Shape rows = {groups, std::tuple_size_v<GroupRow>};
  add("first_groups", record_.first_groups.front().data(), rows);
  add("groups", record_.groups.front().data(), rows);
  add("first_options", record_.first_options.data(), {std::ssize(record_.first_options)});
  add("clip", &record_.clip, {});
  add("first_schedule", record_.first_schedule.data(), {std::tuple_size_v<CurveRow>});
  add("schedule", record_.schedule.data(), {std::tuple_size_v<CurveRow>});
}

void Tuning::restored() {
  restore_groups();
  restore_options();
  restore_schedule();
  write_rules(0, rules_);
  write_common();
}

void Tuning::restore_groups() {
  for (std::size_t group = 0; group < rules_.size(); ++group) {
    Hyperparameters& rule = rules_[group];
    rule.lr = record_.rates[group];
    const Hyperparameters saved = with_row(rule, record_.groups[group]);
    const GroupRow first = row_of(groups_.rules[group]);
    if (record_.first_groups[group] == first) {
      if (row_of(rule) != first)
        warn_of_override(fmt::format("group {}", group), describe_rule(rule), describe_rule(saved));
      rule = saved;
    }
    warn_of_change(fmt::format("group {}", group), describe_rule(saved), describe_rule(rule));
  }
}

void Tuning::restore_options() {
  const auto [first_clip, ema, skip_above] = record_.first_options;
  if (first_clip == finite_limit(options_.clip)) {
    if (const double now = finite_limit(common_.max_norm); now != first_clip)
      warn_of_override("clip", fmt::to_string(now), fmt::to_string(record_.clip));
    common_.max_norm = record_.clip;
  }
  const auto compare = [&](std::string_view what, double saved, double now) {
    warn_of_change(what, fmt::to_string(saved), fmt::to_string(now));
  };
  compare("clip", record_.clip, finite_limit(common_.max_norm));
  compare("ema", ema, options_.ema);
  compare("skip_above", skip_above, finite_limit(options_.skip_above));
}

void Tuning::restore_schedule() {
  const RateCurve first = curve_in(record_.first_schedule);
  const RateCurve saved = curve_in(record_.schedule);
  if (first_schedule_.kind == RateCurve::none || first_schedule_ == first) {
    first_schedule_ = first;
    common_.schedule = saved;
  }
  warn_of_change("schedule", saved.describe(), common_.schedule.describe());
}

void Tuning::warn_of_override(std::string_view what, std::string_view set,
                              std::string_view saved) const {
  if (set == saved || model_.team.rank() != 0) return;
  warn(
      fmt::format("the optimizer's {} was set to {}, and the restore has made it {}. To change a "
                  "saved setting, set it after the restore.",
                  what, set, saved));
}

void Tuning::warn_of_change(std::string_view what, std::string_view saved,
                            std::string_view now) const {
  if (saved == now || model_.team.rank() != 0) return;
  warn(fmt::format("the optimizer's {} was saved as {}, and goes on as {}", what, saved, now));
}

}  // namespace lockstep::detail::inline optimizer
