#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

namespace actor_learner {

/// Passes one item at a time between threads. Once it is closed, nobody waits.
template <class T>
class Mailbox {
 public:
  /// False if the mailbox is closed.
  bool put(T item) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || !item_; });
    item_ = std::move(item);
    changed_.notify_all();
    return !closed_;
  }

  /// Nothing if the mailbox is closed.
  std::optional<T> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closed_ || item_; });
    changed_.notify_all();
    return closed_ ? std::nullopt : std::exchange(item_, std::nullopt);
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<T> item_;
  bool closed_ = false;
};

}  // namespace actor_learner
