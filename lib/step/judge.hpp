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
  [[nodiscard]] DeviceVerdict latest() const { return {verdict_.data(), used_.data()}; }

  /// Waits for the last verdict.
  [[nodiscard]] Verdict wait_for_verdict() const;
  /// Waits likewise.
  [[nodiscard]] bool was_used(TensorId id);
  /// Says that a graph may have made a new verdict.
  void replayed() { used_copy_is_current_ = false; }
  /// The error to throw if the newest verdict to have reached the host is one skipped step too
  /// many.
  [[nodiscard]] std::optional<Error> too_many_skipped();

  void add_saved_arrays(std::vector<SavedArray>& arrays) const;
  void restored();

 private:
  [[nodiscard]] bool scale_is_dynamic() const { return model_.options.loss_scale > 0; }

  const Model& model_;
  double max_unscale_ = std::numeric_limits<double>::max();
  DeviceArray<Verdict> verdict_;
  Memory host_verdict_;
  DeviceArray<int> tensor_of_square_;
  DeviceArray<bool> used_;
  Memory used_copy_;
  bool used_copy_is_current_ = false;
  std::int64_t skips_reported_ = 0;
};

}  // namespace lockstep::detail::inline step
