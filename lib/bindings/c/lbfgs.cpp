#include "bindings/c/handles.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

static_assert(LOCKSTEP_LBFGS_STALLED == static_cast<int>(LbfgsStatus::stalled));

namespace {

LbfgsOptions convert(const lockstep_lbfgs_options* options) {
  const auto given = unpack(options, lockstep_lbfgs_defaults(), "lockstep_lbfgs_defaults()");
  return {.history = given.history,
          .gradient_tolerance = given.gradient_tolerance,
          .loss_tolerance = given.loss_tolerance,
          .first_move = given.first_move,
          .max_trials = given.max_trials};
}

}  // namespace

const char* lockstep_lbfgs_status_name(lockstep_lbfgs_outcome status) {
  return get(__func__, [&] { return name_of(LbfgsStatus{status}); });
}

lockstep_status lockstep_lbfgs_create(lockstep_replica* model,
                                      const lockstep_lbfgs_options* options,
                                      lockstep_lbfgs** lbfgs) {
  return call(__func__, [&] {
    LbfgsOptions chosen;
    prepare(model, lbfgs, [&] { chosen = convert(options); });
    *lbfgs = make<lockstep_lbfgs>(Lbfgs(model->model, chosen));
  });
}

lockstep_status lockstep_lbfgs_destroy(lockstep_lbfgs** lbfgs) {
  return call(__func__, [&] { destroy(lbfgs); });
}

lockstep_status lockstep_lbfgs_set_bounds(lockstep_lbfgs* lbfgs, int id, double lower,
                                          double upper) {
  return call(__func__, [&] { open(lbfgs).lbfgs.set_bounds(id, lower, upper); });
}

lockstep_status lockstep_lbfgs_set_element_bounds(lockstep_lbfgs* lbfgs, int id, const void* lower,
                                                  const void* upper, int64_t count,
                                                  lockstep_dtype type) {
  return call(__func__,
              [&] { open(lbfgs).lbfgs.set_element_bounds(id, lower, upper, count, DType{type}); });
}

lockstep_status lockstep_lbfgs_next(lockstep_lbfgs* lbfgs, bool* more) {
  return deliver(__func__, more, "more", [&] { return open(lbfgs).lbfgs.next(); });
}

lockstep_status lockstep_lbfgs_step(lockstep_lbfgs* lbfgs, bool* accepted) {
  return deliver(__func__, accepted, "accepted", [&] { return open(lbfgs).lbfgs.step(); });
}

lockstep_status lockstep_lbfgs_restart(lockstep_lbfgs* lbfgs) {
  return call(__func__, [&] { open(lbfgs).lbfgs.restart(); });
}

lockstep_lbfgs_outcome lockstep_lbfgs_status(const lockstep_lbfgs* lbfgs) {
  return get(__func__, [&] { return static_cast<int>(open(lbfgs).lbfgs.status()); });
}

double lockstep_lbfgs_loss(const lockstep_lbfgs* lbfgs) {
  return get(__func__, [&] { return open(lbfgs).lbfgs.loss(); });
}

int64_t lockstep_lbfgs_iterations(const lockstep_lbfgs* lbfgs) {
  return get(__func__, [&] { return open(lbfgs).lbfgs.iterations(); });
}

int64_t lockstep_lbfgs_evaluations(const lockstep_lbfgs* lbfgs) {
  return get(__func__, [&] { return open(lbfgs).lbfgs.evaluations(); });
}
