#include "step/replica_state.hpp"

namespace lockstep::detail::inline step {

ReplicaState::ReplicaState(std::shared_ptr<TeamState> team, const std::vector<Tensor>& tensors,
                           const ReplicaOptions& options)
    : ModelState(std::move(team), tensors, options),
      sums_(model()),
      accumulator_(model(), sums_),
      tables_(model()),
      pipeline_(model(), sums_, accumulator_, tables_),
      grains_(model(), accumulator_, tables_, pipeline_),
      judge_(model(), tables_) {}

void ReplicaState::begin(const Grain& grain) {
  if (finished()) {
    fail(ErrorCode::invalid_state,
         "begin came while the last step's gradient was still there. Call clear after finish.");
  }
  grains_.begin(grain);
}

void ReplicaState::start_step(std::string_view call) {
  pipeline_.require_finishable(call);
  announce(ReplicaEvent::finish);
  announce(ReplicaEvent::access);
  frozen().start_step(accumulator_.has_graphs());
  // On a GPU the host goes by the verdicts of earlier steps, as far as they have reached it.
  const bool on_gpu = model().device().space() == Space::device;
  if (on_gpu && !skipping_ && !model().device().capturing(stream()))
    skipping_ = judge_.too_many_skipped();
}

void ReplicaState::end_step() {
  TeamState& team = model().team;
  if (model().device().capturing(stream())) return;
  const bool on_gpu = model().device().space() == Space::device;
  if (const auto error = on_gpu ? std::exchange(skipping_, {}) : judge_.too_many_skipped()) {
    // Hosts that run ahead of their GPUs notice at different steps.
    if (on_gpu && team.size() > 1) team.monitor().give_up(*error);
    throw Error(*error);
  }
  const std::int64_t interval = model().options.check_every;
  if (++steps_; interval > 0 && steps_ % interval == 0) check_drift();
  team.end_step();
}

void ReplicaState::count_replay(std::string_view call) {
  if (model().device().space() == Space::device) skipping_ = judge_.too_many_skipped();
  pipeline_.compare(call);
  // This puts the graph's collectives under the deadline, and ahead of any commit.
  model().team.streams().fork(stream());
  model().team.streams().join(stream());
  judge_.replayed();
}

void ReplicaState::finish() {
  if (finished()) return;
  const std::string call = fmt::format("finish({})", model().title());
  start_step(call);
  const Reduced reduced = pipeline_.finish(grains_.accumulate(), Goal::gradients, call);
  judge_.decide(reduced);
  finished_ = reduced;
  end_step();
}

Reduced ReplicaState::take_back(std::string_view call) {
  pipeline_.require_finishable(call);
  announce(ReplicaEvent::access);
  pipeline_.compare(call);
  const Reduced reduced = pipeline_.take_back(finished_.value_or(Reduced{}));
  finished_.reset();
  return reduced;
}

void ReplicaState::clear() {
  grains_.require_between_steps("clear");
  pipeline_.clear();
  finished_.reset();
}

void ReplicaState::freeze(TensorId id, bool frozen) {
  require(model().at(id).spec->trained(), "\"{}\" is not trained, so it cannot be frozen",
          model().name(id));
  grains_.require_between_steps("freeze");
  if (finished()) {
    // The step has settled what it updates, and a shard's owner must still send out all of that.
    fail(ErrorCode::invalid_state,
         "freeze came while a finished gradient was still there. Call it after clear, or after the "
         "optimizer's step.");
  }
  this->frozen().set(id, frozen);
}

std::vector<SavedArray> ReplicaState::arrays() {
  std::vector<SavedArray> arrays = ModelState::arrays();
  judge_.add_saved_arrays(arrays);
  pipeline_.reducers().add_saved_arrays(arrays);
  return arrays;
}

void ReplicaState::restored() {
  judge_.restored();
  skipping_.reset();
  if (finished()) clear();
  ModelState::restored();
}

}  // namespace lockstep::detail::inline step
