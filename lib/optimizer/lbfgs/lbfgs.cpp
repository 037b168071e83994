#include "base/access.hpp"
#include "optimizer/lbfgs/lbfgs_state.hpp"

namespace lockstep {

using namespace detail;

namespace {

LbfgsState& state_of(const Lbfgs& lbfgs) { return Access::state_as<LbfgsState>(lbfgs); }

}  // namespace

const char* name_of(LbfgsStatus status) {
  constexpr std::array names = {"running", "small_gradient", "small_decrease", "stalled"};
  require_known(status, LbfgsStatus::stalled, "status of L-BFGS");
  return names[static_cast<std::size_t>(status)];
}

Lbfgs::Lbfgs(Replica& model, Sized<LbfgsOptions> options)
    : Trackable(std::make_shared<LbfgsState>(
          std::static_pointer_cast<ReplicaState>(Access::state<Trackable>(model)),
          unpack(options))) {}

void Lbfgs::set_bounds(TensorId id, double lower, double upper) {
  state_of(*this).set_bounds(id, lower, upper);
}

void Lbfgs::set_element_bounds(TensorId id, const void* lower, const void* upper,
                               std::int64_t count, DType type) {
  state_of(*this).set_bounds(id, {lower, count, type}, {upper, count, type});
}

bool Lbfgs::next() { return state_of(*this).next(); }
bool Lbfgs::step() { return state_of(*this).step(); }
void Lbfgs::restart() { state_of(*this).restart(); }

LbfgsStatus Lbfgs::status() const { return state_of(*this).status(); }
double Lbfgs::loss() const { return state_of(*this).loss(); }
std::int64_t Lbfgs::iterations() const { return state_of(*this).iterations(); }
std::int64_t Lbfgs::evaluations() const { return state_of(*this).evaluations(); }

}  // namespace lockstep
