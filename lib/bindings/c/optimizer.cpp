#include <fmt/ranges.h>

#include "bindings/c/rules.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

static_assert(LOCKSTEP_SHARD_ON == static_cast<int>(Sharding::on));

namespace {

OptimizerOptions convert(const lockstep_optimizer_options* options) {
  const auto given =
      unpack(options, lockstep_optimizer_defaults(), "lockstep_optimizer_defaults()");
  return {.shard = Sharding{given.shard},
          .clip = given.clip,
          .ema = given.ema,
          .skip_above = given.skip_above};
}

PlateauOptions convert(const lockstep_plateau_options* options) {
  const auto given = unpack(options, lockstep_plateau_defaults(), "lockstep_plateau_defaults()");
  return {.factor = given.factor,
          .patience = given.patience,
          .threshold = given.threshold,
          .cooldown = given.cooldown,
          .min_lr = given.min_lr};
}

/// The call is collective, so it is left to refuse a null name, which it does on every rank.
std::string slot_name(const char* slot) { return slot == nullptr ? "" : slot; }

}  // namespace

lockstep_status lockstep_optimizer_create(lockstep_replica* model, const lockstep_group* groups,
                                          int count, const lockstep_optimizer_options* options,
                                          lockstep_optimizer** optimizer) {
  return call(__func__, [&] {
    std::vector<Group> rules;
    OptimizerOptions chosen;
    prepare(model, optimizer, [&] {
      std::vector<Shape> shapes(model->model.size());
      for (TensorId id = 0; Shape & shape : shapes) shape = model->model.tensor(id++).shape();
      rules = convert_groups(groups, count, shapes);
      chosen = convert(options);
    });
    *optimizer = make<lockstep_optimizer>(model->team, Optimizer(model->model, rules, chosen));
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

lockstep_status lockstep_optimizer_skip(lockstep_optimizer* optimizer) {
  return call(__func__, [&] { open(optimizer).optimizer.skip(); });
}

lockstep_status lockstep_optimizer_updates(const lockstep_optimizer* optimizer, int64_t* updates) {
  return deliver(__func__, updates, "updates", [&] { return open(optimizer).optimizer.updates(); });
}

lockstep_status lockstep_optimizer_set_weight_decay(lockstep_optimizer* optimizer, double decay) {
  return call(__func__, [&] { open(optimizer).optimizer.set_weight_decay(decay); });
}

lockstep_status lockstep_optimizer_set_group_weight_decay(lockstep_optimizer* optimizer, int group,
                                                          double decay) {
  return call(__func__, [&] { open(optimizer).optimizer.set_weight_decay(group, decay); });
}

lockstep_status lockstep_optimizer_set_betas(lockstep_optimizer* optimizer, double beta1,
                                             double beta2) {
  return call(__func__, [&] { open(optimizer).optimizer.set_betas(beta1, beta2); });
}

lockstep_status lockstep_optimizer_set_group_betas(lockstep_optimizer* optimizer, int group,
                                                   double beta1, double beta2) {
  return call(__func__, [&] { open(optimizer).optimizer.set_betas(group, beta1, beta2); });
}

lockstep_status lockstep_optimizer_set_momentum(lockstep_optimizer* optimizer, double momentum) {
  return call(__func__, [&] { open(optimizer).optimizer.set_momentum(momentum); });
}

lockstep_status lockstep_optimizer_set_group_momentum(lockstep_optimizer* optimizer, int group,
                                                      double momentum) {
  return call(__func__, [&] { open(optimizer).optimizer.set_momentum(group, momentum); });
}

lockstep_status lockstep_optimizer_set_clip(lockstep_optimizer* optimizer, double clip) {
  return call(__func__, [&] { open(optimizer).optimizer.set_clip(clip); });
}

lockstep_status lockstep_optimizer_set_schedule(lockstep_optimizer* optimizer,
                                                const lockstep_schedule* schedule) {
  return call(__func__,
              [&] { open(optimizer).optimizer.set_schedule(convert_schedule(schedule)); });
}

lockstep_status lockstep_optimizer_scheduled_lr(const lockstep_optimizer* optimizer, int group,
                                                double* lr) {
  return deliver(__func__, lr, "lr", [&] { return open(optimizer).optimizer.scheduled_lr(group); });
}

lockstep_status lockstep_optimizer_reduce_on_plateau(lockstep_optimizer* optimizer, double score,
                                                     const lockstep_plateau_options* options,
                                                     bool* reduced) {
  return deliver(__func__, reduced, "reduced", [&] {
    PlateauOptions chosen;
    on_all_or_none(*open(optimizer).team, [&] { chosen = convert(options); });
    return optimizer->optimizer.reduce_on_plateau(score, chosen);
  });
}

lockstep_status lockstep_optimizer_use_average(lockstep_optimizer* optimizer, bool use) {
  return call(__func__, [&] { open(optimizer).optimizer.use_average(use); });
}

bool lockstep_optimizer_using_average(const lockstep_optimizer* optimizer) {
  return get(__func__, [&] { return open(optimizer).optimizer.using_average(); });
}

const char* lockstep_optimizer_slots(lockstep_optimizer* optimizer, int id) {
  return get(__func__, [&] {
    const std::vector<std::string> names = open(optimizer).optimizer.slots(id);
    optimizer->slots = fmt::to_string(fmt::join(names, " "));
    return optimizer->slots.c_str();
  });
}

lockstep_status lockstep_optimizer_read_slot(const lockstep_optimizer* optimizer, int id,
                                             const char* slot, void* to, int64_t count,
                                             lockstep_dtype type) {
  return call(__func__, [&] {
    open(optimizer).optimizer.read_slot(id, slot_name(slot), to, count, DType{type});
  });
}

lockstep_status lockstep_optimizer_write_slot(lockstep_optimizer* optimizer, int id,
                                              const char* slot, const void* from, int64_t count,
                                              lockstep_dtype type) {
  return call(__func__, [&] {
    open(optimizer).optimizer.write_slot(id, slot_name(slot), from, count, DType{type});
  });
}

lockstep_status lockstep_optimizer_set_steps(lockstep_optimizer* optimizer, int64_t steps) {
  return call(__func__, [&] { open(optimizer).optimizer.set_steps(steps); });
}
