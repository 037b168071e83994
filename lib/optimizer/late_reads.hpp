#pragma once

#include "base/saveable.hpp"
#include "model/model.hpp"

namespace lockstep::detail::inline optimizer {

/// Lets a save copy the optimizer's moments off the GPU during the next forward and backward pass.
/// Only an update writes them, so only that has to wait.
class LateReads final : public LateReader {
 public:
  explicit LateReads(const Model& model)
      : model_(model),
        stream_(model.device().make_stream()),
        start_(model.device().make_event(false)),
        end_(model.device().make_event(false)) {}

  Stream begin() override {
    if (!std::exchange(reading_, true)) start_->order(model_.stream(), stream_.get());
    return stream_.get();
  }

  void end() override { end_->record(stream_.get()); }

  /// Goes ahead of anything that writes the moments on the model's stream, and of each save.
  void fence() {
    if (model_.device().capturing(model_.stream())) {
      end_->hold_replays(model_.stream());
    } else if (std::exchange(reading_, false)) {
      end_->hold(model_.stream());
    }
  }

 private:
  const Model& model_;
  OwnedStream stream_;
  std::unique_ptr<Event> start_, end_;
  bool reading_ = false;
};

}  // namespace lockstep::detail::inline optimizer
