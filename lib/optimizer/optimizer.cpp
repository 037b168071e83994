#include "base/access.hpp"
#include "optimizer/optimizer_state.hpp"

namespace lockstep {

using namespace detail;

namespace {

OptimizerState& state_of(const Optimizer& optimizer) {
  return Access::state_as<OptimizerState>(optimizer);
}

}  // namespace

Optimizer::Optimizer(Replica& model, const std::vector<Group>& groups,
                     Sized<OptimizerOptions> options)
    : Trackable(std::make_shared<OptimizerState>(
          std::static_pointer_cast<ReplicaState>(Access::state<Trackable>(model)), groups,
          unpack(options))) {}

void Optimizer::step() { state_of(*this).step(); }
void Optimizer::replayed() { state_of(*this).replayed(); }
std::int64_t Optimizer::steps() const { return state_of(*this).steps(); }
void Optimizer::set_lr(double lr) { state_of(*this).set_rate({}, lr); }
void Optimizer::set_lr(int group, double lr) { state_of(*this).set_rate(group, lr); }
double Optimizer::lr(int group) const { return state_of(*this).rate(group); }
bool Optimizer::sharded() const { return state_of(*this).sharded(); }

}  // namespace lockstep
