#pragma once

#include "reduce/pipeline.hpp"
#include "step/verdict_kernels.hpp"

namespace lockstep::detail::inline step {

/// A step's verdict, where kernels can read it. The host sees it only by waiting.
struct DeviceVerdict {
  const Verdict* verdict;
  const bool* used;  ///< For each tensor, whether any rank had a gradient for it.
};

/// Gives the verdict on each reduced step: its loss and norm, whether to skip it, and the next loss
/// scale. Every rank reaches the same one from the same numbers, with no communication.
class Judge {
 public:
  /// Collective.
  Judge(const Model& model, const Tables& tables);

  DeviceVerdict decide(const Reduced& reduced);
  /// Skips the step that has just been judged.
  void veto();
  /// Later steps with a larger norm are skipped. 0 skips none.
  void set_norm_limit(double limit) { norm_limit_ = limit; }
  /// Sets the count of steps, in stream order.
  void set_steps(std::int64_t steps);
  [[nodiscard]] DeviceVerdict latest() const { return {verdict_.data(), used_.data()}; }

  /// Waits for the last verdict.
  [[nodiscard]] Verdict wait_for_verdict() const;
  /// Waits likewise.
  [[nodiscard]] bool was_used(TensorId id);
  /// Waits likewise.
  [[nodiscard]] double norm_of(TensorId id);
  /// Those of the newest verdict to have reached the host. Never waits.
  [[nodiscard]] StepResults latest_results();
  /// Says that a graph may have made a new verdict.
  void replayed() { forget_copies(); }
  /// The error to throw if the newest verdict to have reached the host is one skipped step too
  /// many.
  [[nodiscard]] std::optional<Error> too_many_skipped();

  void add_saved_arrays(std::vector<SavedArray>& arrays) const;
  void restored();

 private:
  [[nodiscard]] bool scale_is_dynamic() const {
    return model_.options.loss_scale > 0 && model_.options.loss_scale_interval > 0;
  }

  void forget_copies();

  const Model& model_;
  double norm_limit_ = 0;
  double max_unscale_ = std::numeric_limits<double>::max();
  DeviceArray<Verdict> verdict_;
  Memory host_verdict_;
  const double* squares_ = nullptr;  ///< Those of the last step.
  std::vector<int> tensor_of_square_;
  DeviceArray<int> device_tensor_of_square_;
  DeviceArray<bool> used_;
  Memory used_copy_;
  bool used_copy_is_current_ = false;
  std::vector<double> norms_;  ///< Of each tensor; empty until they are asked for.
  StepResults results_;
  std::int64_t skips_reported_ = 0;
};

}  // namespace lockstep::detail::inline step
