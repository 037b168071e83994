#include "device/host/thread_pool.hpp"

#include <algorithm>

#include "base/thread.hpp"

namespace lockstep::detail::inline device {
namespace {

/// With fewer, waking a helper takes about as long as its share of the work.
constexpr std::int64_t least_chunks_a_thread = 4;

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::start(int threads, const cpu_set_t& cores) {
  while (std::ssize(helpers_) + 1 < threads) {
    helpers_.push_back(start_thread("the rank's other cores", [this, cores] {
      // A thread inherits its maker's affinity, which OpenMP may have narrowed to one core.
      sched_setaffinity(0, sizeof cores, &cores);
      help();
    }));
  }
}

void ThreadPool::Work::take_chunks() {
  for (std::int64_t first = next.fetch_add(chunk); first < jobs; first = next.fetch_add(chunk)) {
    action(first, std::min(first + chunk, jobs));
  }
}

void ThreadPool::run(std::int64_t jobs, std::int64_t chunk, const JobRange& action) {
  const std::int64_t wanted =
      std::min(std::ssize(helpers_), (jobs / chunk / least_chunks_a_thread) - 1);
  if (wanted <= 0 || in_use_.exchange(true)) return action(0, jobs);

  Work work{jobs, chunk, action};
  std::unique_lock lock(mutex_);
  work_ = &work;
  vacancies_ = wanted;
  lock.unlock();
  wake_.notify_all();
  work.take_chunks();

  lock.lock();
  vacancies_ = 0;
  all_done_.wait(lock, [this] { return helping_ == 0; });
  work_ = nullptr;
  in_use_ = false;
}

void ThreadPool::help() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || vacancies_ > 0; });
    if (stopping_) return;
    --vacancies_, ++helping_;
    Work& work = *work_;
    lock.unlock();
    work.take_chunks();
    lock.lock();
    if (--helping_ == 0) all_done_.notify_one();
  }
}

}  // namespace lockstep::detail::inline device
