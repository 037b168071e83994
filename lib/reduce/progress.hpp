#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "base/task.hpp"

namespace lockstep::detail::inline reduce {

/// Advances a task while the backward pass runs, since MPI moves data only inside MPI calls: on a
/// thread of its own, or else whenever it is nudged. Thread-safe. What the task throws stays in it,
/// for whoever takes it.
class Progress {
 public:
  explicit Progress(bool threaded);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  [[nodiscard]] bool threaded() const { return thread_.joinable(); }
  void start(Task task);
  /// Polls the task, unless another thread is doing so.
  void nudge();
  /// Polls the task, and throws what it has thrown.
  void advance();
  /// Hands the task over, if one was started.
  std::optional<Task> take();

 private:
  void poll();
  void work();

  std::mutex mutex_;
  std::optional<Task> task_;
  bool over_ = true;
  bool stopping_ = false;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace lockstep::detail::inline reduce
