#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace lockstep::detail::inline checkpoint {

/// A thread that runs jobs in order. It receives none of the process's signals.
class Worker {
 public:
  using Result = std::shared_future<void>;

  Worker() = default;
  /// Finishes every job first.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Comes before any other call. Throws if the thread cannot start.
  void start();
  /// What the job captured is destroyed on the worker, before the result is ready.
  Result submit(std::function<void()> job);
  [[nodiscard]] std::int64_t jobs_done();
  /// Whether all jobs are done, after waiting up to `seconds` for that.
  bool idle_within(double seconds);

 private:
  struct Job {
    std::function<void()> run;
    std::promise<void> promise;
  };

  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> queue_;
  std::int64_t submitted_ = 0;
  std::int64_t done_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

inline bool ready_within(const Worker::Result& result, double seconds) {
  return result.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::ready;
}

}  // namespace lockstep::detail::inline checkpoint
