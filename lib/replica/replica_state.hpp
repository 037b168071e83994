// What stands behind a `Replica`, and what an optimizer builds on.
#pragma once

#include "replica/drift.hpp"
#include "replica/step.hpp"

namespace lockstep::detail {

/// The f32 masters of a replica's 16-bit tensors, which its optimizer keeps.
class Masters {
 public:
  virtual ~Masters() = default;

  /// After the caller, or replication, has written the values.
  virtual void follow_values(MasterFlow flow) = 0;
  /// Collective. After a checkpoint has written the masters.
  virtual void restore_values() = 0;
  /// Makes `array`, which describes a tensor's values, describe its master if it has one.
  virtual void substitute(TensorId id, SavedArray& array) const = 0;
};

class ReplicaState final : public Saveable {
 public:
  /// Collective.
  ReplicaState(std::shared_ptr<TeamState> team, const std::vector<Tensor>& tensors,
               const ReplicaOptions& options);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] Reducer& reducer() { return reducer_; }
  [[nodiscard]] Step& step() { return step_; }

  /// Null unless the replica has an optimizer.
  [[nodiscard]] Masters* masters() const { return masters_; }
  void set_masters(Masters* masters) { masters_ = masters; }

  void replicate(int root);
  void changed();
  void average_buffers();
  void check_identical();
  void freeze(TensorId id, bool frozen);
  void finish();

  /// Runs `work`, which is a step's collective part, and then what the host does once a step.
  void take_step(const std::function<void()>& work);
  void set_on_update(std::function<void()> callback) { on_update_ = std::move(callback); }
  /// The library has written, or queued writes to, the values.
  void updated() const {
    if (on_update_) on_update_();
  }

  std::vector<SavedArray> arrays() override;
  [[nodiscard]] Stream stream() const override { return model_.stream(); }
  void restored() override;

 private:
  void check_drift();

  std::shared_ptr<TeamState> team_;
  Model model_;
  Reducer reducer_;
  Step step_;
  std::optional<DriftCheck> drift_;
  DeviceArray<float> buffer_sums_;
  Masters* masters_ = nullptr;
  std::function<void()> on_update_;
  std::int64_t steps_ = 0;
};

}  // namespace lockstep::detail
