#include "control/watchdog.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/clock.hpp"
#include "base/error.hpp"

namespace lockstep::detail {

Watchdog::Watchdog(std::string who, const Settings& settings)
    : who_(std::move(who)),
      grace_(settings.grace),
      may_abort_(settings.abort),
      timeout_(settings.timeout),
      thread_([this] { patrol(); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

Error Watchdog::failure() {
  const std::scoped_lock lock(mutex_);
  unheeded_since_.reset();
  return failure_.value_or(Error(ErrorCode::internal, "the team has not failed"));
}

void Watchdog::fail(const Error& error) {
  {
    const std::scoped_lock lock(mutex_);
    failure_ = error;
    failed_ = true;
  }
  const std::scoped_lock lock(abort_mutex_);
  if (transport_ != nullptr) transport_->abort();
}

std::int64_t Watchdog::take_stuck_call() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(stuck_call_, 0);
}

void Watchdog::watch(Transport& transport,
                     const std::function<std::unique_ptr<Event>()>& make_event) {
  const std::scoped_lock lock(mutex_, abort_mutex_);
  oldest_.event = make_event();
  newest_.event = make_event();
  transport_ = &transport;
}

void Watchdog::unwatch() {
  const std::scoped_lock lock(mutex_, abort_mutex_);
  transport_ = nullptr;
  oldest_ = {};
  newest_ = {};
  unheeded_since_.reset();
}

// Two marks are enough: the clock runs for the oldest, and passes to the newest when that is done.
void Watchdog::mark(Stream stream, std::int64_t number, std::string text) {
  const std::scoped_lock lock(mutex_);
  if (transport_ == nullptr) return;
  if (oldest_.call == 0) oldest_since_ = now();
  Mark& mark = oldest_.call == 0 ? oldest_ : newest_;
  mark.event->record(stream);
  mark.call = number;
  mark.text = std::move(text);
}

void Watchdog::guard(std::string what, const std::function<void()>& call) {
  const auto set_guarded = [this](std::string text) {
    const std::scoped_lock lock(mutex_);
    guarded_ = std::move(text);
    guarded_since_ = now();
  };
  set_guarded(std::move(what));
  const std::shared_ptr<void> on_exit(nullptr, [&](void*) { set_guarded({}); });
  call();
}

void Watchdog::set_open_step(std::function<std::string()> describe) {
  const std::scoped_lock lock(mutex_);
  open_step_ = std::move(describe);
  open_step_since_ = now();
}

void Watchdog::patrol() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    wake_.wait_for(lock, std::chrono::duration<double>(std::clamp(timeout_ / 40, 0.01, 0.25)));
    if (failed_) {
      end_process_if_stuck();
      continue;
    }
    try {
      check_open_step();
      check_guard();
      if (transport_ != nullptr) check_transport(lock);
    } catch (...) {
      const Error error = current_error();
      raise(lock, error.code(), fmt::format("{}: {}", who_, error.message()));
    }
  }
}

void Watchdog::check_transport(std::unique_lock<std::mutex>& lock) {
  while (oldest_.call != 0 && oldest_.event->done()) {
    oldest_.call = 0;
    std::swap(oldest_, newest_);
    oldest_since_ = now();
    warned_ = false;
  }
  if (const std::string error = transport_->background_error(); !error.empty()) {
    stuck_call_ = oldest_.call;
    raise(lock, ErrorCode::transport, fmt::format("{}: {}", who_, error));
    return;
  }
  const double waited = oldest_.call == 0 ? 0 : now() - oldest_since_;
  const auto report = [&] {
    return fmt::format("{} has waited {:.3g} s for the GPU to finish {}", who_, waited,
                       oldest_.text);
  };
  if (waited > timeout_) {
    stuck_call_ = oldest_.call;
    raise(lock, ErrorCode::timeout, report());
  } else if (waited > timeout_ / 4 && !std::exchange(warned_, true)) {
    warn(report());
  }
}

void Watchdog::check_open_step() {
  if (!open_step_ || now() - open_step_since_ < timeout_ / 2) return;
  warn(fmt::format("{} has been in one grain for {:.3g} s, and other ranks may be waiting. {}",
                   who_, now() - open_step_since_, std::exchange(open_step_, {})()));
}

void Watchdog::check_guard() {
  if (guarded_.empty() || now() - guarded_since_ < timeout_) return;
  detail::fail(ErrorCode::timeout,
               "{} has not returned in {:.3g} s. NCCL_DEBUG=INFO shows where it waits.", guarded_,
               now() - guarded_since_);
}

void Watchdog::raise(std::unique_lock<std::mutex>& lock, ErrorCode code,
                     const std::string& message) {
  warn(message);
  unheeded_since_ = now();
  lock.unlock();
  fail(Error(code, message));
  lock.lock();
}

void Watchdog::end_process_if_stuck() const {
  if (!may_abort_ || !unheeded_since_ || now() - *unheeded_since_ < grace_) return;
  warn(
      fmt::format("{} is stuck outside the library {:.3g} s after the team failed, so the process "
                  "ends here. LOCKSTEP_ABORT=off prevents this.",
                  who_, grace_));
  std::abort();
}

}  // namespace lockstep::detail
