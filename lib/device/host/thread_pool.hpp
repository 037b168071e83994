#pragma once

#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep::detail::inline device {

/// Does jobs `first` to `end` - 1. It must not throw.
using JobRange = std::function<void(std::int64_t first, std::int64_t end)>;

/// Shares independent jobs between the calling thread and a few helpers. The helpers sleep between
/// calls, so they take nothing from the program's own threads.
class ThreadPool {
 public:
  ThreadPool() = default;
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  /// Starts helpers on `cores`, until there are `threads` with the caller.
  void start(int threads, const cpu_set_t& cores);

  /// Does all the jobs, `chunk` at a time. The caller does them alone if they are few, or if the
  /// helpers are busy with another call. Thread-safe.
  void run(std::int64_t jobs, std::int64_t chunk, const JobRange& action);

 private:
  struct Work {
    std::int64_t jobs;
    std::int64_t chunk;
    const JobRange& action;
    std::atomic<std::int64_t> next = 0;

    void take_chunks();
  };

  void help();

  std::atomic<bool> in_use_ = false;
  std::mutex mutex_;
  std::condition_variable wake_, all_done_;
  Work* work_ = nullptr;
  std::int64_t vacancies_ = 0;  ///< How many more helpers may join `work_`.
  int helping_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace lockstep::detail::inline device
