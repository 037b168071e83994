#pragma once

#include <unordered_map>

#include "model/frozen.hpp"
#include "model/layout.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline model {

/// What a replica is made of, which all of its parts look at. On the host, only `frozen` changes.
struct Model {
  /// Collective.
  Model(TeamState& owner, std::vector<Tensor> listed, const ReplicaOptions& given);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// Refuses an ID that the replica lacks.
  [[nodiscard]] const Stored& at(TensorId id) const;
  [[nodiscard]] const std::string& name(TensorId id) const { return storage[id].spec->name; }
  /// Whether there is nothing to reduce in it.
  [[nodiscard]] bool all_frozen(const Bucket& bucket) const;
  /// Names the replica, and what is frozen in it, in a collective call.
  [[nodiscard]] std::string title() const {
    return "replica " + std::to_string(number) + frozen.describe();
  }
  [[nodiscard]] Scaling scaling() const {
    return {storage.statistics(), history.data(), options.result == Reduction::mean};
  }

  [[nodiscard]] Device& device() const { return team.device(); }
  [[nodiscard]] Launcher& kernels() const { return team.device().kernels(); }
  /// The caller's.
  [[nodiscard]] Stream stream() const { return options.stream; }
  /// Runs a kernel that takes `blocks` on all of them.
  void launch_on_blocks(const auto& kernel, Stream on) const {
    kernels().launch(kernel, blocks.size(), on);
  }

  TeamState& team;
  /// Tells it from the team's other replicas, in the same way on every rank.
  const std::int64_t number;
  const std::vector<Tensor> tensors;
  const ReplicaOptions options;
  const Storage storage;
  const Layout layout;
  Frozen frozen;
  DeviceArray<Block> blocks;
  DeviceArray<StepHistory> history;
  std::unordered_map<std::string_view, TensorId> ids;
};

}  // namespace lockstep::detail::inline model
