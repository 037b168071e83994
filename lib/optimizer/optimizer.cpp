#include "base/access.hpp"
#include "optimizer/optimizer_state.hpp"

namespace lockstep {

using namespace detail;

namespace {

OptimizerState& state_of(const Optimizer& optimizer) {
  return Access::state_as<OptimizerState>(optimizer);
}

Tuning& tuning_of(const Optimizer& optimizer) { return state_of(optimizer).tuning(); }

}  // namespace

Optimizer::Optimizer(Replica& model, const std::vector<Group>& groups,
                     Sized<OptimizerOptions> options)
    : Trackable(std::make_shared<OptimizerState>(
          std::static_pointer_cast<ReplicaState>(Access::state<Trackable>(model)), groups,
          unpack(options))) {}

void Optimizer::step() { state_of(*this).step(); }
void Optimizer::skip() { state_of(*this).skip(); }
void Optimizer::replayed() { state_of(*this).replayed(); }
std::int64_t Optimizer::steps() const { return state_of(*this).steps(); }
std::int64_t Optimizer::updates() const { return state_of(*this).updates(); }
bool Optimizer::sharded() const { return state_of(*this).sharded(); }

void Optimizer::set_lr(double lr) { tuning_of(*this).set_rate({}, lr); }
void Optimizer::set_lr(int group, double lr) { tuning_of(*this).set_rate(group, lr); }
void Optimizer::set_weight_decay(double decay) { tuning_of(*this).set_weight_decay({}, decay); }
void Optimizer::set_weight_decay(int group, double decay) {
  tuning_of(*this).set_weight_decay(group, decay);
}
void Optimizer::set_betas(double beta1, double beta2) {
  tuning_of(*this).set_betas({}, beta1, beta2);
}
void Optimizer::set_betas(int group, double beta1, double beta2) {
  tuning_of(*this).set_betas(group, beta1, beta2);
}
void Optimizer::set_momentum(double momentum) { tuning_of(*this).set_momentum({}, momentum); }
void Optimizer::set_momentum(int group, double momentum) {
  tuning_of(*this).set_momentum(group, momentum);
}
void Optimizer::set_clip(double clip) { tuning_of(*this).set_clip(clip); }
void Optimizer::set_schedule(const Schedule& schedule) {
  tuning_of(*this).set_schedule(*Access::state(schedule));
}

double Optimizer::lr(int group) const { return tuning_of(*this).rule(group).lr; }
double Optimizer::scheduled_lr(int group) const { return state_of(*this).scheduled_rate(group); }

bool Optimizer::reduce_on_plateau(double score, Sized<PlateauOptions> options) {
  return state_of(*this).reduce_on_plateau(score, options);
}

void Optimizer::use_average(bool use) { state_of(*this).use_average(use); }
bool Optimizer::using_average() const { return state_of(*this).using_average(); }

std::vector<std::string> Optimizer::slots(TensorId id) const {
  return state_of(*this).slot_names(id);
}

void Optimizer::read_slot(TensorId id, const std::string& slot, void* to, std::int64_t count,
                          DType type) const {
  state_of(*this).read_slot(id, slot, to, count, type);
}

void Optimizer::write_slot(TensorId id, const std::string& slot, const void* from,
                           std::int64_t count, DType type) {
  state_of(*this).write_slot(id, slot, {from, count, type});
}

void Optimizer::set_steps(std::int64_t steps) { state_of(*this).set_steps(steps); }

}  // namespace lockstep
