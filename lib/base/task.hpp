// Communication is written as coroutines, so that it reads top to bottom yet never blocks: `ready`
// or a progress thread advances it a little, and one loop in the team waits under a deadline.
#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace lockstep::detail::inline base {

/// Work that advances only when it is polled. Whatever it refers to must outlive it.
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  /// What a suspended coroutine waits for. It lives in that coroutine's frame.
  struct Condition {
    bool (*test)(void* awaiter) = nullptr;
    void* awaiter = nullptr;
  };

  struct promise_type {  // NOLINT(readability-identifier-naming): the language fixes this name
    Condition awaited;
    std::exception_ptr error;

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }
  };

  /// A task with nothing to do.
  Task() = default;
  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  /// Runs as far as it can without waiting. True once it is done; throws what the work threw.
  bool poll() {
    if (!handle_) return true;
    promise_type& promise = handle_.promise();
    if (!handle_.done()) {
      if (promise.awaited.test != nullptr && !promise.awaited.test(promise.awaited.awaiter)) {
        return false;
      }
      handle_.resume();
    }
    if (promise.error) std::rethrow_exception(promise.error);
    return handle_.done();
  }

  auto operator co_await();

 private:
  explicit Task(Handle handle) : handle_(handle) {}
  Handle handle_;
};

/// `co_await until(predicate)` suspends a task until a poll finds the predicate true.
/// The predicate captures by reference only: GCC 12 destroys awaited temporaries twice.
template <class Predicate>
struct [[nodiscard]] Until {
  static_assert(std::is_trivially_destructible_v<Predicate>);
  Predicate predicate;

  bool await_ready() { return predicate(); }
  void await_suspend(Task::Handle task) {
    task.promise().awaited = {[](void* self) { return static_cast<Until*>(self)->predicate(); },
                              this};
  }
  void await_resume() {}
};

template <class Predicate>
Until<Predicate> until(Predicate predicate) {
  return {predicate};
}

inline auto Task::operator co_await() {
  return until([this] { return poll(); });
}

}  // namespace lockstep::detail::inline base
