#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep::stand_in {

/// Becomes ready when a piece of work, and all before it on its stream, is done.
using Marker = std::shared_future<void>;

inline Marker done_marker() {
  std::promise<void> done;
  done.set_value();
  return done.get_future();
}

inline bool is_done(const Marker& marker) {
  return marker.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace lockstep::stand_in

/// A thread that does its work in order. It finishes all of it before it is destroyed.
struct CUstream_st {
 public:
  using Marker = lockstep::stand_in::Marker;

  CUstream_st(int gpu, bool blocking) : gpu(gpu), blocking(blocking) {}

  Marker push(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    last_ = queue_.emplace_back(Work{std::move(work)}).done.get_future();
    pushed_.notify_one();
    return last_;
  }

  [[nodiscard]] Marker last() {
    const std::scoped_lock lock(mutex_);
    return last_;
  }

  const int gpu;
  const bool blocking;  ///< Whether it takes turns with the default stream.
  bool destroyed = false;
  /// While the stream is being captured, its work goes here instead.
  std::vector<std::function<void()>>* capture = nullptr;
  unsigned long long captures = 0;

 private:
  struct Work {
    std::function<void()> run;
    std::promise<void> done;
  };

  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (pushed_.wait(lock, stop, [this] { return !queue_.empty(); })) {
      Work work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      std::exchange(work.run, {})();
      work.done.set_value();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any pushed_;
  std::deque<Work> queue_;
  Marker last_ = lockstep::stand_in::done_marker();
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};
