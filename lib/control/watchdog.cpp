#include "control/watchdog.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/clock.hpp"
#include "base/thread.hpp"
#include "control/roll_call.hpp"

namespace lockstep::detail::inline control {

Watchdog::Watchdog(std::string who, const Settings& settings,
                   std::shared_ptr<BlockingCalls> blocking_calls, FailureReport& report)
    : who_(std::move(who)),
      grace_(settings.grace),
      may_abort_(settings.abort),
      timeout_(settings.timeout),
      blocking_calls_(std::move(blocking_calls)),
      report_(report) {
  try {
    thread_ = start_thread("the watchdog", [this] { patrol(); });
  } catch (const Error&) {
    start_error_ = std::current_exception();
  }
}

void Watchdog::require_running() const {
  if (start_error_) std::rethrow_exception(start_error_);
}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

Error Watchdog::failure() {
  const std::scoped_lock lock(mutex_);
  unheeded_since_.reset();
  return failure_.value_or(Error(ErrorCode::internal, "the team has not failed"));
}

void Watchdog::fail(const Error& error) {
  post(error);
  abort_or_hold(error);
}

void Watchdog::post(const Error& error) {
  {
    const std::scoped_lock lock(mutex_);
    failure_ = error;
    failed_ = true;
  }
  if (FailureBoard* board = board_) board->post(as_news(error, who_));
}

bool Watchdog::others_alerted() const {
  const FailureBoard* board = board_;
  return alerted_ || (board != nullptr && board->any_alerted());
}

// Without a relay, holding a timeout's abort would keep a blocked caller from ever naming the
// missing ranks. The other nodes' work has taken long too, so they listen for the news.
void Watchdog::abort_or_hold(const Error& error) {
  if (spans_nodes_ && !others_alerted()) {
    const std::scoped_lock lock(mutex_);
    if (relay_ || error.code() != ErrorCode::timeout) {
      if (!abort_held_since_) abort_held_since_ = running_time();
      return;
    }
  }
  abort_transport();
}

void Watchdog::check_held_abort(std::unique_lock<std::mutex>& lock) {
  if (!abort_held_since_) return;
  if (relay_ && failure_) relay_->tell(*failure_);
  if (!others_alerted() && running_time() - *abort_held_since_ < timeout_) return;
  lock.unlock();
  abort_transport();
  lock.lock();
  abort_held_since_.reset();
}

void Watchdog::abort_transport() {
  const std::scoped_lock lock(abort_mutex_);
  if (transport_ != nullptr) transport_->abort();
}

// An abort can let a peer's kernel finish with garbage. The pause lets the node's other watchdogs
// fail their teams first.
void Watchdog::fail_with_node(std::unique_lock<std::mutex>& lock, const Error& error) {
  lock.unlock();
  post(error);
  if (board_ != nullptr) std::this_thread::sleep_for(std::chrono::milliseconds(500));
  abort_or_hold(error);
  lock.lock();
}

std::int64_t Watchdog::take_stuck_call() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(stuck_call_, 0);
}

void Watchdog::watch(Transport& transport,
                     const std::function<std::unique_ptr<Event>()>& make_event) {
  const std::scoped_lock lock(marking_mutex_, mutex_, abort_mutex_);
  oldest_.event = make_event();
  newest_.event = make_event();
  spare_event_ = make_event();
  transport_ = &transport;
}

void Watchdog::unwatch() {
  if (failed_) abort_transport();  // It may have been held back.
  const std::scoped_lock lock(marking_mutex_, mutex_, abort_mutex_);
  transport_ = nullptr;
  oldest_ = {};
  newest_ = {};
  spare_event_.reset();
  unheeded_since_.reset();
  relay_.reset();
}

// Two marks are enough: the clock runs for the oldest, and passes to the newest when that is done.
void Watchdog::mark(Stream stream, std::int64_t number, std::string text) {
  const std::scoped_lock marking(marking_mutex_);
  if (!spare_event_) return;
  {
    // A full GPU queue blocks this call, so it must not hold the lock that the thread needs.
    const BlockingCalls::Scope scope(*blocking_calls_, "queueing work on the GPU");
    spare_event_->record(stream);
  }
  const std::scoped_lock lock(mutex_);
  if (oldest_.call == 0) oldest_since_ = running_time();
  Mark& mark = oldest_.call == 0 ? oldest_ : newest_;
  std::swap(mark.event, spare_event_);
  mark.call = number;
  mark.text = std::move(text);
}

void Watchdog::use_board(std::unique_ptr<FailureBoard> board) {
  owned_board_ = std::move(board);
  board_ = owned_board_.get();
  wake_.notify_one();
}

bool Watchdog::failed_on_node() {
  const FailureBoard* board = board_;
  if (board == nullptr || failed_) return failed_;
  if (const std::optional<Error> news = board->posted()) {
    note_stuck_call(*news);
    fail(*news);
  }
  return failed_;
}

void Watchdog::note_stuck_call(const Error& news) {
  const std::scoped_lock lock(mutex_);
  if (news.code() == ErrorCode::timeout) stuck_call_ = oldest_.call;
}

void Watchdog::span_nodes(std::optional<Relay> relay) {
  const std::scoped_lock lock(mutex_);
  relay_ = std::move(relay);
  spans_nodes_ = true;
}

void Watchdog::note_alerted() {
  alerted_ = true;
  if (FailureBoard* board = board_) board->note_alerted();
}

void Watchdog::retire() {
  if (FailureBoard* board = board_) board->retire();
  const std::scoped_lock lock(mutex_);
  relay_.reset();
}

void Watchdog::set_open_step(std::function<std::string()> describe) {
  const std::scoped_lock lock(mutex_);
  open_step_ = std::move(describe);
  open_step_since_ = running_time();
}

void Watchdog::patrol() {
  FailureBoard* entered = nullptr;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    wake_.wait_for(lock, std::chrono::duration<double>(std::clamp(timeout_ / 40, 0.01, 0.25)));
    running_time();  // That clock needs frequent calls.
    if (entered == nullptr && board_ != nullptr) {
      lock.unlock();
      (entered = board_)->enter();
      lock.lock();
    }
    if (failed_) {
      check_held_abort(lock);
      end_process_if_stuck();
      continue;
    }
    try {
      check_open_step();
      check_blocking_calls();
      if (transport_ != nullptr) check_transport(lock);
      if (transport_ != nullptr && entered != nullptr && !failed_) check_for_news(lock);
    } catch (...) {
      const Error error = current_error();
      raise(lock, error.code(), fmt::format("{}: {}", who_, error.message()));
    }
  }
  if (entered != nullptr) entered->leave();
}

void Watchdog::check_for_news(std::unique_lock<std::mutex>& lock) {
  std::optional<Error> news = board_.load()->posted();
  const std::optional<FailureBoard::Death> death = news ? std::nullopt : board_.load()->find_dead();
  if (death) news = death->error;
  if (!news && relay_) news = relay_->hear();
  if (!news) return;
  // A rank that has left a call may fail before this one has noticed that the call is complete.
  if (!news_since_) news_since_ = now();
  if (now() - *news_since_ < 0.1) return;
  if (death) report_.write(death->error, {Blame::Cause::died, {death->rank}});
  // A caller with nothing on the GPU is not stuck, however long it stays outside the library.
  if (oldest_.call != 0 || blocking_calls_->oldest()) unheeded_since_ = running_time();
  if (news->code() == ErrorCode::timeout) stuck_call_ = oldest_.call;
  fail_with_node(lock, *news);
}

void Watchdog::check_transport(std::unique_lock<std::mutex>& lock) {
  while (oldest_.call != 0 && oldest_.event->done()) {
    oldest_.call = 0;
    std::swap(oldest_, newest_);
    oldest_since_ = running_time();
    warned_ = false;
  }
  if (const std::string error = transport_->background_error(); !error.empty()) {
    stuck_call_ = oldest_.call;
    raise(lock, ErrorCode::transport, fmt::format("{}: {}", who_, error));
    return;
  }
  const double waited = oldest_.call == 0 ? 0 : running_time() - oldest_since_;
  const auto report = [&] {
    return fmt::format("{} has waited {:.3g} s for the GPU to finish {}", who_, waited,
                       oldest_.text);
  };
  if (waited > timeout_) {
    stuck_call_ = oldest_.call;
    raise(lock, ErrorCode::timeout, report());
  } else if (waited > timeout_ / 4 && !std::exchange(warned_, true)) {
    slow_work_ = spans_nodes_.load();
    warn(report());
  }
}

void Watchdog::check_open_step() {
  if (!open_step_ || running_time() - open_step_since_ < timeout_ / 2) return;
  warn(fmt::format("{} has been in one grain for {:.3g} s, and other ranks may be waiting. {}",
                   who_, running_time() - open_step_since_, std::exchange(open_step_, {})()));
}

void Watchdog::check_blocking_calls() {
  const std::optional<BlockingCalls::Call> call = blocking_calls_->oldest();
  if (!call || running_time() - call->since < timeout_) return;
  detail::fail(
      ErrorCode::timeout,
      "{} has not returned in {:.3g} s, as when another rank has stopped or makes another call",
      call->name, running_time() - call->since);
}

void Watchdog::raise(std::unique_lock<std::mutex>& lock, ErrorCode code,
                     const std::string& message) {
  warn(message);
  const Error error(code, message);
  report_.write_own(error);
  unheeded_since_ = running_time();
  fail_with_node(lock, error);
}

void Watchdog::end_process_if_stuck() {
  // The team may have failed in a way that this thread did not raise, with a call still blocked.
  const std::optional<BlockingCalls::Call> call = blocking_calls_->oldest();
  if (!unheeded_since_ && call && running_time() - call->since > timeout_)
    unheeded_since_ = running_time();
  if (!may_abort_ || !unheeded_since_ || running_time() - *unheeded_since_ < grace_) return;
  warn(
      fmt::format("{} is stuck {:.3g} s after the team failed, so the process ends here. "
                  "LOCKSTEP_ABORT=off prevents this. The failure: {}",
                  who_, grace_, failure_ ? failure_->message() : ""));
  std::_Exit(1);
}

}  // namespace lockstep::detail::inline control
