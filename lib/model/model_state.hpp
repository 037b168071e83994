// The half of a `Replica` that looks after its values. step/replica_state.hpp adds the step.
#pragma once

#include "base/hooks.hpp"
#include "model/drift.hpp"

namespace lockstep::detail::inline model {

/// The f32 masters of a replica's 16-bit tensors, which its optimizer keeps.
class Masters {
 public:
  virtual ~Masters() = default;

  /// Follows values that have been written. A master that still rounds to its value is kept.
  virtual void follow_values() = 0;
  /// Collective. Gives every rank the root's copy of the masters that all ranks hold.
  virtual void broadcast(int root) = 0;
  /// Collective. Rounds the masters to the values, after a checkpoint has written them.
  virtual void restore_values() = 0;
  /// Makes `array`, which describes a tensor's values, describe its master if it has one.
  virtual void substitute(TensorId id, SavedArray& array) const = 0;
  /// Refuses `call` while other values, such as an average, stand in for the trained ones.
  virtual void require_trained_values(std::string_view /*call*/) const {}
};

class ModelState : public Saveable {
 public:
  /// Collective.
  ModelState(std::shared_ptr<TeamState> team, const std::vector<Tensor>& tensors,
             const ReplicaOptions& options)
      : team_(std::move(team)), model_(*team_, tensors, options) {}

  [[nodiscard]] const Model& model() const { return model_; }
  /// Null unless the replica has an optimizer.
  [[nodiscard]] Masters* masters() const { return masters_; }
  void set_masters(Masters* masters) { masters_ = masters; }

  void replicate(int root);
  void changed();
  void broadcast_buffers(int root);
  void average_buffers();
  void check_identical();

  void set_on_update(std::function<void()> callback) { on_update_ = std::move(callback); }
  [[nodiscard]] Hooks<ReplicaEvent>& observers() { return observers_; }
  /// Tells the observers, at the start of a collective call. What they throw reaches every rank.
  void announce(ReplicaEvent event);
  /// Says that the library has written the values, or has queued such writes.
  void updated();

  std::vector<SavedArray> arrays() override;
  [[nodiscard]] Stream stream() const override { return model_.stream(); }
  void check_before_restore() override;
  void restored() override;
  /// Collective. Like `restored`, when only parameters and buffers have been overwritten.
  void loaded();

 protected:
  [[nodiscard]] Frozen& frozen() { return model_.frozen; }
  /// Collective. Unlike `check_identical`, it may come while another replica's step is open.
  void check_drift();

 private:
  std::shared_ptr<TeamState> team_;
  Model model_;
  std::optional<DriftCheck> drift_;
  DeviceArray<float> buffer_sums_;
  Masters* masters_ = nullptr;
  std::function<void()> on_update_;
  Hooks<ReplicaEvent> observers_;
};

}  // namespace lockstep::detail::inline model
