#include "reduce/progress.hpp"

#include "base/thread.hpp"

namespace lockstep::detail::inline reduce {

Progress::Progress(bool threaded) {
  if (threaded)
    thread_ = start_thread("communication during the backward pass", [this] { work(); });
}

Progress::~Progress() {
  if (!threaded()) return;
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void Progress::start(Task task) {
  {
    const std::scoped_lock lock(mutex_);
    task_ = std::move(task);
    over_ = false;
  }
  wake_.notify_one();
}

void Progress::nudge() {
  if (threaded()) return;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) poll();
}

void Progress::advance() {
  const std::scoped_lock lock(mutex_);
  over_ = task_->poll();
}

std::optional<Task> Progress::take() {
  const std::scoped_lock lock(mutex_);
  over_ = true;
  return std::exchange(task_, {});
}

void Progress::poll() {
  try {
    over_ = over_ || task_->poll();
  } catch (...) {
    over_ = true;
  }
}

void Progress::work() {
  // The thread may share a core with the backward pass, and sockets buffer more than this long.
  constexpr std::chrono::microseconds pause(20);
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !over_; });
    if (stopping_) return;
    poll();
    wake_.wait_for(lock, pause);
  }
}

}  // namespace lockstep::detail::inline reduce
