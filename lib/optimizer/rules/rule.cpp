// The way from the public rules to their implementations, and the helpers of those.
#include <lockstep/optimizer.hpp>

#include "base/access.hpp"
#include "optimizer/groups.hpp"

namespace lockstep {
namespace detail::inline optimizer {
namespace {

template <class AnyAdam>
Hyperparameters settings_of(const AnyAdam& rule) {
  return {.rule = rule.amsgrad ? AllRules::index_of<AmsGradRule>() : AllRules::index_of<AdamRule>(),
          .decoupled = std::is_same_v<AnyAdam, AdamW>,
          .lr = rule.lr,
          .beta1 = rule.beta1,
          .beta2 = rule.beta2,
          .eps = rule.eps,
          .weight_decay = rule.weight_decay};
}

Hyperparameters settings_of(const SGD& rule) {
  return {.rule = rule.momentum == 0 ? AllRules::index_of<SgdRule>()
                                     : AllRules::index_of<MomentumRule>(),
          .nesterov = rule.nesterov,
          .lr = rule.lr,
          .beta1 = rule.momentum,
          .weight_decay = rule.weight_decay};
}

Hyperparameters settings_of(const Adagrad& rule) {
  return {.rule = AllRules::index_of<AdagradRule>(),
          .lr = rule.lr,
          .eps = rule.eps,
          .weight_decay = rule.weight_decay};
}

auto state_of_rule(const CustomRule& rule) {
  return std::make_shared<RuleState>(
      RuleState{{.rule = callers_rule, .lr = rule.lr, .weight_decay = rule.weight_decay}, rule});
}

template <class PublicRule>
auto state_of_rule(Sized<PublicRule> rule) {
  return std::make_shared<RuleState>(RuleState{settings_of(unpack(rule))});
}

}  // namespace

void require_setting(bool condition, std::string_view complaint) {
  require(condition, "{}", complaint);
}

void require_not_negative(double value, std::string_view name) {
  require(std::isfinite(value) && value >= 0, "{} must be finite and not negative, but is {}", name,
          value);
}

void require_fraction(double value, std::string_view name) {
  require(value >= 0 && value < 1, "{} must be in [0, 1), but is {}", name, value);
}

std::string describe_numbers(std::string_view format, std::array<double, 4> numbers) {
  return fmt::format(fmt::runtime(format), numbers[0], numbers[1], numbers[2], numbers[3]);
}

}  // namespace detail::inline optimizer

Rule::Rule(const CustomRule& rule) : state_(detail::state_of_rule(rule)) {}
Rule::Rule(detail::Sized<SGD> rule) : state_(detail::state_of_rule(rule)) {}
Rule::Rule(detail::Sized<Adam> rule) : state_(detail::state_of_rule(rule)) {}
Rule::Rule(detail::Sized<AdamW> rule) : state_(detail::state_of_rule(rule)) {}
Rule::Rule(detail::Sized<Adagrad> rule) : state_(detail::state_of_rule(rule)) {}

}  // namespace lockstep
