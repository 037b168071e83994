// What stands behind an `Optimizer`. optimizer_state.cpp has its step, and slots.cpp the ways in
// and out of its state.
#pragma once

#include "optimizer/average.hpp"
#include "optimizer/custom/custom_update.hpp"
#include "optimizer/given_gradients.hpp"
#include "optimizer/late_reads.hpp"
#include "optimizer/plateau.hpp"
#include "optimizer/tensor_states.hpp"
#include "optimizer/whole_array.hpp"
#include "step/replica_state.hpp"

namespace lockstep::detail::inline optimizer {

class OptimizerState final : public Saveable, private Masters {
 public:
  /// Collective.
  OptimizerState(std::shared_ptr<ReplicaState> replica, const std::vector<Group>& groups,
                 const OptimizerOptions& options);
  ~OptimizerState() override;

  void step();
  /// Collective. A step from gradients that are reduced already. It updates only their tensors.
  void step_with(std::span<const GivenGradient> gradients);
  void skip();
  void replayed();
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  [[nodiscard]] std::int64_t updates() { return states_.fetch().front().run.updates; }
  [[nodiscard]] bool sharded() const { return sharded_; }
  [[nodiscard]] Tuning& tuning() { return tuning_; }
  [[nodiscard]] double scheduled_rate(int group);
  bool reduce_on_plateau(double score, Sized<PlateauOptions> given);

  void use_average(bool use);
  [[nodiscard]] bool using_average() const { return average_ && average_->swapped(); }
  [[nodiscard]] std::vector<std::string> slot_names(TensorId id) const;
  void read_slot(TensorId id, const std::string& name, void* to, std::int64_t count, DType type);
  void write_slot(TensorId id, const std::string& name, const CallersArray& from);
  void set_steps(std::int64_t steps);
  /// Where this rank keeps the whole of a slot, or null if it does not. Not collective.
  [[nodiscard]] void* whole_slot(TensorId id, std::string_view name);
  /// The rank that updates a tensor with a custom rule, or `any_owner`.
  [[nodiscard]] int owner(TensorId id) const { return sharded_ ? owners_.at(id) : any_owner; }

  std::vector<SavedArray> arrays() override;
  [[nodiscard]] Stream stream() const override { return model_.stream(); }
  void check_before_save() override;
  void restored() override;

 private:
  void follow_values() override { align_masters(MasterFlow::from_changed_values); }
  void broadcast(int root) override;
  void restore_values() override;
  void substitute(TensorId id, SavedArray& array) const override;

  void align_masters(MasterFlow flow);
  /// Collective. Rounds the masters to the values, and gives those to every rank.
  void spread_masters();
  /// Refuses `call` while the replica holds the average.
  void require_trained_values(std::string_view call) const override;

  /// What must match on all ranks in a step.
  [[nodiscard]] std::string describe_call(std::string_view name) const;
  void require_steppable() const;
  void step_after_verdict(const std::string& call);
  /// Updates this rank's blocks and the tables, and leaves every gradient zero.
  void update(const Reduced& reduced, DeviceVerdict verdict);
  void apply(const Reduced& reduced, std::span<const GivenGradient> tables, DeviceVerdict verdict);
  void update_blocks(const Shard::Run& run, const Sums& sums);
  void update_table(const GivenGradient& gradient);
  void update_custom(const Reduced& reduced, DeviceVerdict verdict);
  void distribute();
  void count_step();

  /// All of a tensor's slots, as a checkpoint would have them, with its master first if it has one.
  [[nodiscard]] std::vector<SavedArray> slots(TensorId id) const;
  /// Collective. Starts `call` on a slot, for which the caller has an array of that size and type.
  SavedArray enter_slot_call(std::string_view call, TensorId id, const std::string& name,
                             const CallersArray& given);

  std::shared_ptr<ReplicaState> replica_;
  const Model& model_;
  const Groups groups_;
  const double decay_;  ///< Of the average, or 0.
  const bool sharded_;
  /// If sharded, the rank that updates each tensor with a custom rule.
  const std::vector<int> owners_;
  Shard shard_;
  Tuning tuning_;
  TensorStates states_;
  DeviceArray<Piece> mastered_;
  std::optional<LateReads> late_reads_;
  std::optional<Average> average_;
  std::optional<CustomUpdate> custom_;
  std::optional<ValueDistribution> distribution_;  ///< If sharded.
  std::optional<GivenGradients> given_;
  Plateau plateau_;
  std::int64_t steps_ = 0;
  bool restored_without_progress_ = false, restored_without_average_ = false;
};

}  // namespace lockstep::detail::inline optimizer
