#include "checkpoint/save/worker.hpp"

#include <pthread.h>

#include <utility>

#include "base/thread.hpp"

namespace lockstep::detail::inline checkpoint {

void Worker::start() {
  thread_ = start_thread("writing checkpoints", [this] { serve(); });
}

Worker::~Worker() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

Worker::Result Worker::submit(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back({std::move(job), {}});
  ++submitted_;
  changed_.notify_all();
  return queue_.back().promise.get_future();
}

std::int64_t Worker::jobs_done() {
  const std::scoped_lock lock(mutex_);
  return done_;
}

bool Worker::idle_within(double seconds) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                           [this] { return done_ == submitted_; });
}

void Worker::serve() {
  pthread_setname_np(pthread_self(), "lockstep-writer");

  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Job job = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      std::exchange(job.run, {})();
      job.promise.set_value();
    } catch (...) {
      job.promise.set_exception(std::current_exception());
    }
    lock.lock();
    ++done_;
    changed_.notify_all();
  }
}

}  // namespace lockstep::detail::inline checkpoint
