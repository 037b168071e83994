#include "model/model_state.hpp"

#include "model/replication.hpp"

namespace lockstep::detail::inline model {

void ModelState::replicate(int root) {
  announce(ReplicaEvent::access);
  broadcast_values(model_, Replicated::everything, root, "replicate");
  if (masters_ != nullptr) {
    masters_->follow_values();
    masters_->broadcast(root);
  }
  updated();
}

void ModelState::changed() {
  if (masters_ != nullptr) masters_->follow_values();
  updated();
}

void ModelState::broadcast_buffers(int root) {
  announce(ReplicaEvent::access);
  broadcast_values(model_, Replicated::buffers, root, "broadcast_buffers");
  updated();
}

void ModelState::average_buffers() {
  announce(ReplicaEvent::access);
  detail::average_buffers(model_, buffer_sums_);
  updated();
}

void ModelState::check_identical() {
  team_->collectives().require_no_open_step("check_identical");
  announce(ReplicaEvent::access);
  check_drift();
}

void ModelState::check_drift() {
  team_->collectives().compare(fmt::format("check_identical(replica {})", model_.number));
  if (team_->size() == 1) return;
  if (!drift_) drift_.emplace(model_);
  drift_->run();
}

void ModelState::announce(ReplicaEvent event) {
  team_->collectives().checked([&] { observers_.run(event); });
}

void ModelState::updated() {
  try {
    observers_.run(ReplicaEvent::update);
  } catch (...) {
    if (team_->size() > 1) team_->monitor().give_up(current_error());
    throw;
  }
  if (on_update_) on_update_();
}

std::vector<SavedArray> ModelState::arrays() {
  observers_.run(ReplicaEvent::access);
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
  arrays.push_back(model_.frozen.saved_array());
  return arrays;
}

void ModelState::check_before_restore() {
  if (masters_ != nullptr) masters_->require_trained_values("a restore or load");
}

void ModelState::restored() {
  model_.frozen.restored();
  loaded();
}

void ModelState::loaded() {
  broadcast_values(model_, Replicated::buffers, 0, "restore");
  if (masters_ != nullptr) masters_->restore_values();
  updated();
}

}  // namespace lockstep::detail::inline model
