#include "bindings/c/handles.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

static_assert(LOCKSTEP_SHARD_ON == static_cast<int>(Sharding::on));

namespace {

void refuse_if(bool is_set, std::string_view rule, std::string_view fields) {
  detail::require(!is_set, "{} has no {}; leave what a rule does not have at 0", rule, fields);
}

template <class AdamRule>
Rule adam_rule(const lockstep_group& group) {
  refuse_if(group.momentum != 0 || group.nesterov, "Adam", "momentum");
  return AdamRule{group.lr, group.beta1, group.beta2, group.eps, group.weight_decay, group.amsgrad};
}

Rule rule_of(const lockstep_group& group) {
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
    default:
      detail::fail(ErrorCode::invalid_argument, "{} is not a valid rule", group.rule);
  }
}

std::vector<Group> convert(const lockstep_group* groups, int count) {
  std::vector<Group> converted;
  for (const auto& group :
       unpack_all(groups, count, lockstep_sgd(0), "groups", "lockstep_sgd() or the like")) {
    const auto ids = span_of(group.tensors, group.count, "tensors");
    converted.push_back({rule_of(group), {ids.begin(), ids.end()}});
  }
  return converted;
}

OptimizerOptions convert(const lockstep_optimizer_options* options) {
  const auto given =
      unpack(options, lockstep_optimizer_defaults(), "lockstep_optimizer_defaults()");
  return {.shard = Sharding{given.shard}, .clip = given.clip};
}

}  // namespace

lockstep_status lockstep_optimizer_create(lockstep_replica* model, const lockstep_group* groups,
                                          int count, const lockstep_optimizer_options* options,
                                          lockstep_optimizer** optimizer) {
  return call(__func__, [&] {
    std::vector<Group> rules;
    OptimizerOptions chosen;
    prepare(model, optimizer, [&] {
      rules = convert(groups, count);
      chosen = convert(options);
    });
    *optimizer = make<lockstep_optimizer>(Optimizer(model->model, rules, chosen));
  });
}

lockstep_status lockstep_optimizer_destroy(lockstep_optimizer** optimizer) {
  return call(__func__, [&] { destroy(optimizer); });
}

lockstep_status lockstep_optimizer_step(lockstep_optimizer* optimizer) {
  return call(__func__, [&] { open(optimizer).optimizer.step(); });
}

lockstep_status lockstep_optimizer_replayed(lockstep_optimizer* optimizer) {
  return call(__func__, [&] { open(optimizer).optimizer.replayed(); });
}

int64_t lockstep_optimizer_steps(const lockstep_optimizer* optimizer) {
  return get(__func__, [&] { return open(optimizer).optimizer.steps(); });
}

lockstep_status lockstep_optimizer_set_lr(lockstep_optimizer* optimizer, double lr) {
  return call(__func__, [&] { open(optimizer).optimizer.set_lr(lr); });
}

lockstep_status lockstep_optimizer_set_group_lr(lockstep_optimizer* optimizer, int group,
                                                double lr) {
  return call(__func__, [&] { open(optimizer).optimizer.set_lr(group, lr); });
}

double lockstep_optimizer_lr(const lockstep_optimizer* optimizer, int group) {
  return get(__func__, [&] { return open(optimizer).optimizer.lr(group); });
}

bool lockstep_optimizer_sharded(const lockstep_optimizer* optimizer) {
  return get(__func__, [&] { return open(optimizer).optimizer.sharded(); });
}
