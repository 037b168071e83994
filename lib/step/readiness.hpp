#pragma once

#include "model/model.hpp"

namespace lockstep::detail::inline step {

/// Which gradients the current grain has finished, and so which buckets may leave.
class Readiness {
 public:
  explicit Readiness(const Model& model);

  void start_step();
  void start_grain();
  /// Throws if the tensor has been made ready as often as it declared already.
  void mark_ready(TensorId id);
  /// Notes that this rank has a gradient for the tensor in this step.
  void note_gradient(TensorId id) { has_gradient_[id] = 1; }
  [[nodiscard]] std::span<const std::uint8_t> has_gradient() const { return has_gradient_; }

  /// How many buckets, from the first, lack nothing. All of a grain's calls take linear time.
  std::int64_t complete_buckets();
  /// A sentence that names the parameters still awaited.
  [[nodiscard]] std::string describe_missing() const;

 private:
  [[nodiscard]] bool awaited(TensorId id) const { return remaining_[id] > 0 && !model_.frozen[id]; }

  const Model& model_;
  std::vector<int> uses_;
  std::vector<int> remaining_;
  std::vector<std::uint8_t> has_gradient_;
  std::int64_t bucket_ = 0;  ///< The first that is not complete.
  std::size_t tensor_ = 0;   ///< The first of its tensors that is still awaited.
};

}  // namespace lockstep::detail::inline step
