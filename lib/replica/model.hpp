#pragma once

#include <unordered_map>

#include "device/kernels.hpp"
#include "reduce/sum_tree.hpp"
#include "replica/layout.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail {

/// What a replica is made of, which all of its parts look at. Only `frozen` ever changes.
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

  [[nodiscard]] Device& device() const { return team.device(); }
  [[nodiscard]] Kernels& kernels() const { return team.device().kernels(); }
  /// The caller's.
  [[nodiscard]] Stream stream() const { return options.stream; }
  /// Runs a kernel that takes `blocks` on all of them.
  void launch_on_blocks(const Kernel& kernel, Stream on) const {
    kernels().launch(kernel, blocks.size(), on);
  }

  TeamState& team;
  /// Tells it from the team's other replicas, in the same way on every rank.
  const std::int64_t number;
  const std::vector<Tensor> tensors;
  const ReplicaOptions options;
  const Storage storage;
  const Layout layout;
  const SumPlan plan_by_rank = SumPlan::by_rank(team.size(), team.rank(), team.settings().fan_in);
  DeviceArray<Block> blocks;
  bool has_staged_gradients = false;
  std::unordered_map<std::string_view, TensorId> ids;
  std::vector<bool> frozen;
};

}  // namespace lockstep::detail
