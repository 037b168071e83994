#include "replica/replica_state.hpp"

#include "replica/replication.hpp"

namespace lockstep::detail {

ReplicaState::ReplicaState(std::shared_ptr<TeamState> team, const std::vector<Tensor>& tensors,
                           const ReplicaOptions& options)
    : team_(std::move(team)),
      model_(*team_, tensors, options),
      reducer_(model_),
      step_(model_, reducer_) {}

void ReplicaState::replicate(int root) {
  broadcast_values(model_, Replicated::everything, root, "replicate");
  if (masters_ != nullptr) masters_->follow_values(MasterFlow::from_values);
  updated();
}

void ReplicaState::changed() {
  if (masters_ != nullptr) masters_->follow_values(MasterFlow::from_changed_values);
  updated();
}

void ReplicaState::average_buffers() {
  detail::average_buffers(model_, buffer_sums_);
  updated();
}

void ReplicaState::check_identical() {
  team_->collectives().require_no_open_step("check_identical");
  check_drift();
}

void ReplicaState::check_drift() {
  team_->collectives().meet(fmt::format("check_identical(replica {})", model_.number));
  if (team_->size() == 1) return;
  if (!drift_) drift_.emplace(model_);
  drift_->run();
}

void ReplicaState::freeze(TensorId id, bool frozen) {
  const Stored& tensor = model_.at(id);
  require(tensor.spec->trained(), "\"{}\" is not trained, so it cannot be frozen", model_.name(id));
  step_.require_between_steps("freeze");
  if (step_.phase() == Step::Phase::finished) {
    // The step has settled what it updates, and a shard's owner must still send out all of that.
    fail(ErrorCode::invalid_state,
         "freeze came while a finished gradient was still there. Call it after clear, or after the "
         "optimizer's step.");
  }
  if (model_.frozen[id] == frozen) return;
  model_.frozen[id] = frozen;
  reducer_.accounts().set_frozen(id, frozen);
  reducer_.frozen_changed();
  if (frozen || !tensor.spec->dense()) return;
  // The caller may have gone on adding to a gradient that nothing cleared.
  const DType type = tensor.spec->gradient_type;
  model_.device().zero(tensor.gradient, tensor.count * size_of(type), stream());
  model_.device().zero(tensor.sum, tensor.count * size_of(wide_type(type)), stream());
}

void ReplicaState::finish() {
  if (step_.phase() == Step::Phase::finished) return;
  take_step([&] { step_.finish(Goal::gradients, fmt::format("finish({})", reducer_.title())); });
}

void ReplicaState::take_step(const std::function<void()>& work) {
  Accounts& accounts = reducer_.accounts();
  const bool on_gpu = model_.device().space() == Space::device;
  const bool captured = model_.device().capturing(stream());
  // On a GPU the host goes by the verdicts of earlier steps, as far as they have reached it.
  std::optional<Error> skipping;
  if (on_gpu && !captured) skipping = accounts.too_many_skipped();
  work();
  if (captured) return;
  if (!on_gpu) skipping = accounts.too_many_skipped();
  if (skipping) {
    // Hosts that run ahead of their GPUs notice at different steps.
    if (on_gpu && team_->size() > 1) team_->monitor().give_up(*skipping);
    throw Error(*skipping);
  }
  const std::int64_t interval = model_.options.check_every;
  if (++steps_; interval > 0 && steps_ % interval == 0) check_drift();
  team_->end_step();
}

std::vector<SavedArray> ReplicaState::arrays() {
  std::vector<SavedArray> arrays;
  for (TensorId id = 0; id < model_.storage.size(); ++id) {
    const Stored& tensor = model_.storage[id];
    const TensorSpec& spec = *tensor.spec;
    SavedArray array{.group = "parameters",
                     .name = spec.name,
                     .type = spec.type,
                     .shape = spec.shape,
                     .extents = {{0, tensor.count, tensor.values}}};
    if (spec.kind == TensorKind::rank_state) {
      array.group = "rank_state";
      array.distribution = Distribution::per_rank;
    } else if (spec.kind == TensorKind::buffer) {
      // Buffers such as batch statistics differ between ranks, and a mix of them means nothing.
      array.group = "buffers";
      array.distribution = Distribution::sharded;
      if (team_->rank() != 0) array.extents.clear();
    } else if (masters_ != nullptr) {
      masters_->substitute(id, array);
    }
    arrays.push_back(std::move(array));
  }
  reducer_.accounts().add_saved_arrays(arrays);
  reducer_.dense().add_saved_arrays(arrays);
  return arrays;
}

void ReplicaState::restored() {
  reducer_.accounts().restored();
  broadcast_values(model_, Replicated::buffers, 0, "restore");
  if (masters_ != nullptr) masters_->restore_values();
  if (step_.phase() == Step::Phase::finished) step_.clear();
  updated();
}

}  // namespace lockstep::detail
