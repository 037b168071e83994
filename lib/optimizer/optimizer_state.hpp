// What stands behind an `Optimizer`.
#pragma once

#include "optimizer/late_reads.hpp"
#include "optimizer/shard.hpp"
#include "reduce/distribution.hpp"
#include "step/replica_state.hpp"

namespace lockstep::detail::inline optimizer {

class OptimizerState final : public Saveable, private Masters {
 public:
  /// Collective.
  OptimizerState(std::shared_ptr<ReplicaState> replica, const std::vector<Group>& groups,
                 const OptimizerOptions& options);
  ~OptimizerState() override;

  void step();
  void replayed();
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  [[nodiscard]] bool sharded() const { return sharded_; }
  [[nodiscard]] double rate(int group) const;
  /// Of every group, if `group` is empty.
  void set_rate(std::optional<int> group, double lr);

  std::vector<SavedArray> arrays() override;
  [[nodiscard]] Stream stream() const override { return model_.stream(); }
  void restored() override;

 private:
  void follow_values() override { align_masters(MasterFlow::from_changed_values); }
  void broadcast(int root) override;
  void restore_values() override;
  void substitute(TensorId id, SavedArray& array) const override;

  void check_group(int group) const;
  void align_masters(MasterFlow flow);
  /// Sends the rates of `count` groups from `first` on to the device.
  void write_rates(int first, int count);
  /// What must match on all ranks in a step.
  [[nodiscard]] std::string describe_call(std::string_view name) const;
  void step_after_finish(const std::string& call);
  /// Updates this rank's blocks and the tables, and leaves every gradient zero.
  void update(const Reduced& reduced, DeviceVerdict verdict);
  void update_blocks(const Shard::Run& run, const Sums& sums);
  void distribute();

  std::shared_ptr<ReplicaState> replica_;
  const Model& model_;
  Groups groups_;
  const double max_norm_;
  const bool sharded_;
  Shard shard_;
  std::optional<LateReads> late_reads_;
  DeviceArray<Hyperparameters> rules_;
  DeviceArray<TensorState> states_;
  std::optional<ValueDistribution> distribution_;  ///< If sharded.
  std::vector<double> rates_;
  std::vector<Groups::Settings> saved_settings_;  ///< For the record: a restore changes none.
  std::int64_t steps_ = 0;
};

}  // namespace lockstep::detail::inline optimizer
