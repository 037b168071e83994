#pragma once

#include "replica/model.hpp"

namespace lockstep::detail {

/// Lets a save copy the optimizer's moments off the GPU during the next forward and backward pass.
/// Only an update writes them, so only that has to wait.
class LateReads {
 public:
  explicit LateReads(const Model& model) : model_(model) {}

  /// A graph would replay its update with no wait, so there are no late reads once there is one.
  [[nodiscard]] bool allowed() const { return model_.device().gpu() >= 0 && !ever_captured_; }

  /// The stream for them, which follows what the model's stream held at the first call since the
  /// last `fence`.
  Stream begin() {
    if (!stream_) {
      ordering_ = model_.device().make_event(false);
      stream_ = model_.device().make_stream();
    }
    if (!std::exchange(reading_, true)) ordering_->order(model_.stream(), stream_.get());
    return stream_.get();
  }

  /// Goes ahead of anything that writes the moments on the model's stream.
  void fence() {
    const bool capturing = model_.device().capturing(model_.stream());
    ever_captured_ = ever_captured_ || capturing;
    if (!std::exchange(reading_, false)) return;
    // A capture cannot depend on work outside it.
    capturing ? model_.team.wait_for(stream_.get())
              : ordering_->order(stream_.get(), model_.stream());
  }

 private:
  const Model& model_;
  OwnedStream stream_;
  std::unique_ptr<Event> ordering_;
  bool reading_ = false;
  bool ever_captured_ = false;
};

}  // namespace lockstep::detail
