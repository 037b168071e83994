#pragma once

#include <lockstep/types.hpp>

namespace actor_learner {

/// A thread's own stream on a GPU, and pinned memory to copy into. With `gpu` -1, plain memory.
class ActorStream {
 public:
  ActorStream(int gpu, std::int64_t bytes);

  [[nodiscard]] lockstep::Stream stream() const { return stream_.get(); }
  [[nodiscard]] std::byte* memory() const { return static_cast<std::byte*>(memory_.get()); }
  /// Waits for this stream alone.
  void wait() const;

 private:
  std::shared_ptr<void> memory_;
  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace actor_learner
