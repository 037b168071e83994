#include "bindings/c/rules.hpp"

#include <iterator>
#include <sstream>

namespace lockstep::detail::c {
namespace {

void refuse_if(bool is_set, std::string_view rule, std::string_view fields) {
  require(!is_set, "{} has no {}; leave what it does not have at 0", rule, fields);
}

template <class AdamRule>
Rule adam_rule(const lockstep_group& group) {
  refuse_if(group.momentum != 0 || group.nesterov, "Adam", "momentum");
  return AdamRule{group.lr, group.beta1, group.beta2, group.eps, group.weight_decay, group.amsgrad};
}

std::vector<std::string> words_of(const char* text) {
  std::istringstream stream(text == nullptr ? "" : text);
  return {std::istream_iterator<std::string>(stream), {}};
}

CustomRule custom_rule(const lockstep_group& group, const std::vector<Shape>& shapes) {
  const auto update = [function = not_null(group.update, "update"), context = group.context,
                       shapes](const std::vector<OwnedTensor>& tensors) {
    RecordList<lockstep_owned_tensor, OwnedTensor> records;
    records.assign(tensors, [&](const OwnedTensor& tensor) -> lockstep_owned_tensor {
      const Shape& shape = shapes[tensor.id];
      return {.next = nullptr,
              .id = tensor.id,
              .type = static_cast<int>(tensor.type),
              .dimensions = static_cast<int>(shape.size()),
              .slot_count = static_cast<int>(tensor.slots.size()),
              .shape = shape.data(),
              .values = tensor.values,
              .gradient = tensor.gradient,
              .slots = tensor.slots.data(),
              .step = tensor.step,
              .lr = tensor.lr,
              .weight_decay = tensor.weight_decay};
    });
    const lockstep_status status = function(records.first(), context);
    if (status == LOCKSTEP_OK) return;
    // Only a status that came with a message is sure to be one of the library's.
    if (status == lockstep_last_status())
      fail(ErrorCode{status}, "a custom rule failed: {}", lockstep_last_message());
    fail(ErrorCode::invalid_state, "a custom rule failed, and returned {}", status);
  };
  CustomRule rule{update, words_of(group.slots), group.lr, group.weight_decay};
  if (group.cost != nullptr)
    rule.cost = [cost = group.cost, context = group.context](TensorId id) {
      return cost(id, context);
    };
  return rule;
}

Rule rule_of(const lockstep_group& group, const std::vector<Shape>& shapes) {
  refuse_if(group.rule != LOCKSTEP_RULE_CUSTOM &&
                (group.update != nullptr || group.cost != nullptr || group.slots != nullptr),
            "a rule of the library's", "update, cost or slots");
  const bool has_betas = group.beta1 != 0 || group.beta2 != 0 || group.amsgrad;
  switch (group.rule) {
    case LOCKSTEP_RULE_SGD:
      refuse_if(has_betas || group.eps != 0, "SGD", "betas, amsgrad or eps");
      return SGD{group.lr, group.momentum, group.nesterov, group.weight_decay};
    case LOCKSTEP_RULE_ADAM:
      return adam_rule<Adam>(group);
    case LOCKSTEP_RULE_ADAMW:
      return adam_rule<AdamW>(group);
    case LOCKSTEP_RULE_ADAGRAD:
      refuse_if(has_betas || group.momentum != 0 || group.nesterov, "Adagrad",
                "betas, amsgrad or momentum");
      return Adagrad{group.lr, group.eps, group.weight_decay};
    case LOCKSTEP_RULE_CUSTOM:
      refuse_if(has_betas || group.momentum != 0 || group.nesterov || group.eps != 0,
                "a custom rule", "betas, amsgrad, momentum or eps");
      return custom_rule(group, shapes);
    default:
      fail(ErrorCode::invalid_argument, "{} is not a valid rule", group.rule);
  }
}

}  // namespace

std::vector<Group> convert_groups(const lockstep_group* groups, int count,
                                  const std::vector<Shape>& shapes) {
  std::vector<Group> converted;
  for (const auto& group :
       unpack_all(groups, count, lockstep_sgd(0), "groups", "lockstep_sgd() or the like")) {
    const auto ids = span_of(group.tensors, group.count, "tensors");
    converted.push_back({rule_of(group, shapes), {ids.begin(), ids.end()}});
  }
  return converted;
}

Schedule convert_schedule(const lockstep_schedule* schedule) {
  const auto given =
      unpack(not_null(schedule, "schedule"), lockstep_constant(0), "lockstep_cosine() or the like");
  const bool falls =
      given.kind == LOCKSTEP_SCHEDULE_LINEAR || given.kind == LOCKSTEP_SCHEDULE_COSINE;
  refuse_if(!falls && (given.total != 0 || given.end != 0), "this schedule", "total or end");
  refuse_if(given.kind != LOCKSTEP_SCHEDULE_STEP_DECAY && (given.every != 0 || given.factor != 0),
            "this schedule", "every or factor");
  switch (given.kind) {
    case LOCKSTEP_SCHEDULE_CONSTANT:
      return Constant{given.warmup};
    case LOCKSTEP_SCHEDULE_LINEAR:
      return Linear{given.warmup, given.total, given.end};
    case LOCKSTEP_SCHEDULE_COSINE:
      return Cosine{given.warmup, given.total, given.end};
    case LOCKSTEP_SCHEDULE_STEP_DECAY:
      return StepDecay{given.warmup, given.every, given.factor};
    default:
      fail(ErrorCode::invalid_argument, "{} is not a valid kind of schedule", given.kind);
  }
}

}  // namespace lockstep::detail::c
