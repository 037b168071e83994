#pragma once

#include "optimizer/groups.hpp"
#include "optimizer/update_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// Each tensor's `TensorState`. They live on the device, so the host has to wait to see them.
class TensorStates {
 public:
  /// Collective.
  TensorStates(const Model& model, const Groups& groups) : model_(model) {
    std::vector<TensorState> states;
    states.reserve(model.storage.size());
    for (TensorId id = 0; id < model.storage.size(); ++id)
      states.push_back({.group = groups.group_of[id], .lazy = !model.storage[id].spec->dense()});
    // The run's progress is read from the first, so there is one even for a replica of nothing.
    if (states.empty()) states.emplace_back();
    model.team.agreement().agree([&] { states_ = {model.device(), states, "bookkeeping"}; });
  }

  [[nodiscard]] TensorState* data() const { return states_.data(); }
  [[nodiscard]] std::int64_t size() const { return states_.size(); }

  /// Waits for the replica's stream, and returns a copy that lasts until the next call.
  std::span<TensorState> fetch() {
    if (!copy_) copy_ = model_.device().allocate_pinned(states_.bytes(), "bookkeeping");
    model_.team.streams().copy_and_wait(copy_.get(), data(), states_.bytes(), model_.stream());
    return {data_of<TensorState>(copy_), static_cast<std::size_t>(size())};
  }

  /// Lets `change` edit such a copy, and writes that back.
  void edit(const std::function<void(std::span<TensorState>)>& change) {
    change(fetch());
    model_.team.streams().copy_and_wait(data(), copy_.get(), states_.bytes(), model_.stream());
  }

 private:
  const Model& model_;
  DeviceArray<TensorState> states_;
  Memory copy_;
};

}  // namespace lockstep::detail::inline optimizer
