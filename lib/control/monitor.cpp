#include "control/monitor.hpp"

#include <bit>
#include <cmath>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "control/first_contact.hpp"

namespace lockstep::detail::inline control {
namespace {

/// A rank that has left a call may fail before another has noticed that the call is complete.
constexpr double respite = 0.1;

/// A yield can cost a whole time slice if anything else runs on the core, so ranks that have a core
/// each yield only after this many idle turns of the wait loop, a few milliseconds.
constexpr std::int64_t turns_between_yields = 4096;
/// A wait this long is for a rank that is busy, and that may have a use for the core.
constexpr double seconds_before_naps = 10;
/// Shorter waits are part of every step, which advances the background work anyway.
constexpr double seconds_before_hooks = 0.05;

int thread_level() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level;
}

/// A peer on another core usually arrives sooner than a call into MPI returns.
bool poll_briefly(const std::function<bool()>& done) {
  for (int polls = 0; polls < 32; ++polls) {
    if (done()) return true;
  }
  return false;
}

}  // namespace

Monitor::Monitor(MPI_Comm comm, const Settings& settings)
    : comm_(adopt_comm(comm, settings)),
      thread_level_(thread_level()),
      hosts_(gather_hosts(comm_, settings)),
      who_(describe_ranks(std::array{rank()}, hosts_)),
      grace_(settings.abort ? std::optional(settings.grace) : std::nullopt),
      failure_report_(settings.failure_report, rank(), hosts_),
      watchdog_(who_, settings, comm_.blocking_calls(), failure_report_),
      calls_(comm_.duplicate()),
      roll_call_(std::make_shared<RollCall>(comm_.duplicate())) {}

bool Monitor::may_call_mpi() const {
  return thread_level_ == MPI_THREAD_SERIALIZED ? !closed_ : may_progress_mpi();
}

bool Monitor::may_progress_mpi() const {
  return !closed_ && (mpi_is_multithreaded() || driver_ == std::this_thread::get_id());
}

void Monitor::span_nodes() {
  // A thread that has the roll call is in the library, and sees to the news itself.
  const auto hear = [this]() -> std::optional<Error> {
    const std::unique_lock lock(roll_mutex_, std::try_to_lock);
    if (!lock) return {};
    roll_call_->serve_failures(calls_);
    std::optional<Error> heard = roll_call_->news() ? roll_call_->news() : roll_call_->posted();
    if (heard) watchdog_.note_alerted();
    return heard;
  };
  const auto tell = [this](const Error& error) {
    const std::unique_lock lock(roll_mutex_, std::try_to_lock);
    if (lock) post_to_other_nodes(error);
  };
  watchdog_.span_nodes(mpi_is_multithreaded() ? std::optional(Relay{hear, tell}) : std::nullopt);
}

void Monitor::check() {
  if (failed()) throw_failure();
}

void Monitor::check_collective() {
  if (thread_level_ == MPI_THREAD_SERIALIZED) driver_ = std::this_thread::get_id();
  check();
  if (closed_) fail(ErrorCode::invalid_state, "a collective call came after MPI_Finalize");
  if (!may_call_mpi()) {
    fail(ErrorCode::invalid_state,
         "a collective call came from a thread that may not call MPI. Make it on the main thread, "
         "or ask MPI_Init_thread for MPI_THREAD_MULTIPLE.");
  }
}

void Monitor::give_up(const Error& error) noexcept {
  if (failed()) return;
  // The report comes first, since a launcher kills every rank once one that is told has exited.
  if (!announced_) failure_report_.write_own(error);
  // Aborting NCCL takes a while, and makes the others fail without knowing why.
  announce(error);
  watchdog_.fail(error);
}

void Monitor::announce(const Error& error) noexcept {
  comm_.abandon();
  if (!may_progress_mpi() || announced_.exchange(true)) return;
  warn_on_error([&] {
    const std::scoped_lock lock(roll_mutex_);
    roll_call_->announce(as_news(error, who_));
  });
  watchdog_.note_alerted();
}

void Monitor::post_to_other_nodes(const Error& error) {
  if (!watchdog_.spans_nodes() || watchdog_.others_alerted()) return;
  comm_.abandon();
  warn_on_error([&] {
    const std::scoped_lock lock(roll_mutex_);
    roll_call_->post(as_news(error, who_));
  });
  watchdog_.note_alerted();
}

void Monitor::close() {
  closed_ = true;
  watchdog_.retire();
}

std::function<void()> Monitor::leave() {
  comm_.abandon();
  const Error error =
      failed() ? watchdog_.failure()
               : Error(ErrorCode::peer_failed,
                       fmt::format("{} left the team without closing it, as when an exception ends "
                                   "its life. Look for that rank's own message.",
                                   who_));
  if (!failed()) failure_report_.write_own(error);
  // The abort cannot wait for `MPI_Finalize`, and the news must reach other nodes ahead of it.
  if (watchdog_.spans_nodes()) announce(error);
  close();
  if (!failed()) watchdog_.fail(error);
  return
      [roll_call = roll_call_, known = announced(), news = as_news(error, who_), grace = grace_] {
        if (!known) roll_call->announce(news);
        if (grace && news.code() == ErrorCode::timeout) return roll_call->linger_or_abort(*grace);
        roll_call->linger();
      };
}

void Monitor::wait(const std::function<bool()>& done, std::string_view what) {
  check();
  try {
    if (!poll_briefly(done)) wait_slowly(done, what);
  } catch (...) {
    escalate();
  }
  // An aborted collective frees its stream too.
  check();
}

void Monitor::run(Task task) {
  wait([&] { return task.poll(); });
}

Pending Monitor::wait(Pending pending) {
  wait([&] { return pending.done(); });
  return pending;
}

bool Monitor::wait_briefly(const std::function<bool()>& done) {
  // Low ranks stop first, so that few have to tell all.
  const double end = running_time() + (std::min(1.5, watchdog_.timeout() / 10) * (1 + turn()));
  bool finished = false;
  wait_unless_left([&] { return (finished = done()) || running_time() > end; });
  return finished;
}

bool Monitor::wait_unless_left(const std::function<bool()>& done) {
  bool finished = false;
  wait([&] { return (finished = done()) || roll_call_->anyone_left(); });
  return finished;
}

void Monitor::say_left() {
  const std::scoped_lock lock(roll_mutex_);
  roll_call_->say_left();
}

void Monitor::wait_after_leaving(const std::function<bool()>& done) {
  wait([&] { return done() || roll_call_->previous_rank_left(); });
  const double timeout = watchdog_.timeout();
  watchdog_.set_timeout(HUGE_VAL);
  wait(done);
  watchdog_.set_timeout(timeout);
}

void Monitor::confirm(double waited) {
  if (watchdog_.failed_on_node()) throw_failure();
  if (!may_progress_mpi()) return;
  // At a timeout, a watchdog with no relay aborts NCCL first, and its rank tells the other nodes
  // once that has freed it. So work that has taken long is followed by listening for that.
  const bool took_long = watchdog_.take_slow_work() || waited > watchdog_.timeout() / 4;
  if (const auto news = listen_for_failure(took_long ? std::min(roll_seconds(), 1.0) : 0))
    give_up(*news);
  // This waits for nothing, but turns a failed comparison of calls into the team's failure.
  wait([this] { return calls_.checked(), true; });
}

std::optional<Error> Monitor::listen_for_failure(double seconds) {
  const std::scoped_lock lock(roll_mutex_);
  listen(seconds, [this] { return !roll_call_->posted(); });
  // The rank that has posted is taking the roll, and will announce who is missing.
  if (roll_call_->posted()) listen(roll_seconds_after_abort() + 1, [] { return true; });
  return roll_call_->news() ? take_news() : roll_call_->posted();
}

std::shared_ptr<void> Monitor::on_long_wait(std::function<void()> hook) {
  const std::scoped_lock lock(hook_mutex_);
  return {this, [this, token = hooks_.add(std::move(hook))](void*) mutable {
            const std::scoped_lock removal(hook_mutex_);
            token.reset();
          }};
}

void Monitor::run_hooks() {
  const std::unique_lock lock(hook_mutex_, std::try_to_lock);
  if (lock && may_progress_mpi()) hooks_.run();
}

void Monitor::wait_slowly(const std::function<bool()>& done, std::string_view what) {
  const double start = running_time();
  bool finished = false;
  const auto unfinished = [&] { return !(finished = finished || poll_briefly(done)); };
  const auto ask = [&] {
    if (!may_progress_mpi()) return std::string();
    return " " + describe_roll(take_roll(calls_.latest(), roll_seconds(), unfinished), hosts_);
  };
  const auto report = [&](std::string_view roll) {
    return fmt::format("{} has waited {:.3g} s{}{} in {}, after {} steps.{}", who_,
                       running_time() - start, what.empty() ? "" : " for ", what,
                       calls_.describe(calls_.latest()), calls_.steps(), roll);
  };

  bool warned = false;
  std::optional<std::string> last_roll;
  std::int64_t turns = 0;
  do {
    attend();
    const double waited = running_time() - start;
    const double timeout = watchdog_.timeout();
    if (waited > seconds_before_hooks) run_hooks();
    if (waited > seconds_before_naps) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else if (crowded_ || ++turns % turns_between_yields == 0) {
      std::this_thread::yield();
    }

    // A rank that has just been asked leaves the report to the one that asked.
    if (!warned && waited > (timeout / 4) + (turn() * roll_seconds())) {
      warned = true;
      if (seconds_since_asked() < timeout / 4) continue;
      const std::string roll = ask();
      if (unfinished()) warn(fmt::format("{} It gives up at {:g} s.", report(roll), timeout));
    } else if (!last_roll && waited > timeout - ((2 - turn()) * roll_seconds())) {
      if (seconds_since_asked() > 3 * roll_seconds()) last_roll = ask();
    } else if (last_roll && waited > timeout) {
      const Error error(
          ErrorCode::timeout,
          report(*last_roll) +
              " If the wait is expected, raise LOCKSTEP_TIMEOUT or use a Patience scope.");
      if (!last_roll->empty()) report_missing(error);
      throw Error(error);
    }
  } while (unfinished());
}

void Monitor::attend() {
  check();
  if (!may_progress_mpi()) return;
  // A check in memory shares its barrier with the transport, so only the call itself drives it.
  if (!calls_.checks_in_memory()) calls_.checked();
  const std::unique_lock lock(roll_mutex_, std::try_to_lock);
  if (!lock) return;
  roll_call_->serve(calls_);
  if (roll_call_->news() && now() - roll_call_->news_time() >= respite) throw *take_news();
}

void Monitor::escalate() {
  try {
    throw;
  } catch (const Disagreement& disagreement) {
    if (!failed()) give_up(explain_disagreement(disagreement.call));
  } catch (const OutOfStep&) {
    if (!failed()) give_up(explain_disagreement(calls_.latest()));
  } catch (...) {
    give_up(current_error());
  }
  throw_failure();
}

void Monitor::throw_failure() {
  Error error = watchdog_.failure();
  // The watchdog takes no roll, so what it found still lacks the names of the missing ranks.
  if (const std::int64_t number = may_progress_mpi() ? watchdog_.take_stuck_call() : 0) {
    post_to_other_nodes(error);
    const auto answers = take_roll(number, roll_seconds_after_abort(), [] { return true; });
    error = take_news().value_or(
        Error(error.code(), fmt::format("{}, after {} steps. {}", error.message(), calls_.steps(),
                                        describe_roll(answers, hosts_))));
    report_missing(error);
    watchdog_.fail(error);
  }
  announce(error);
  throw Error(error);
}

void Monitor::report_missing(const Error& error) {
  const std::scoped_lock lock(roll_mutex_);
  if (roll_call_->news()) return;
  failure_report_.write(error, {Blame::Cause::missing, silent_ranks(roll_call_->answers())});
}

Error Monitor::explain_disagreement(std::int64_t number) {
  // Every rank sees the disagreement. Rank 0 explains it to all, unless it is held up.
  const auto always = [] { return true; };
  const double seconds = roll_seconds_after_abort();
  if (rank() > 0) listen((1 + turn()) * seconds, always);
  if (auto news = take_news()) return *news;
  const std::vector<std::string> answers = take_roll(number, seconds, always);
  if (auto news = take_news()) return *news;
  const bool mid_step = std::ranges::any_of(
      answers, [](std::string_view answer) { return answer.ends_with(CallLog::mid_step_mark); });
  return {
      ErrorCode::mismatch,
      fmt::format("ranks made different collective calls, after {} steps. {} Every rank must "
                  "make the same calls in the same order.{}",
                  calls_.steps(), describe_roll(answers, hosts_),
                  mid_step ? " A call between begin and finish comes after the buckets that ready "
                             "has released. If ranks release different ones, turn the replica's "
                             "option overlap off."
                           : "")};
}

std::vector<std::string> Monitor::take_roll(std::int64_t number, double seconds,
                                            const std::function<bool()>& go_on) {
  const std::scoped_lock lock(roll_mutex_);
  comm_.abandon();  // An answer may come at any later time.
  roll_call_->ask(number, calls_);
  const std::vector<std::string>& answers = roll_call_->answers();
  listen(seconds, [&] { return std::ranges::any_of(answers, &std::string::empty) && go_on(); });
  return answers;
}

void Monitor::listen(double seconds, const std::function<bool()>& go_on) {
  const std::scoped_lock lock(roll_mutex_);
  for (const double end = now() + seconds;; std::this_thread::yield()) {
    roll_call_->serve(calls_);
    if (roll_call_->news() || !go_on() || now() >= end) return;
  }
}

std::optional<Error> Monitor::take_news() {
  const std::scoped_lock lock(roll_mutex_);
  if (!roll_call_->news()) return {};
  announced_ = true;
  watchdog_.note_alerted();
  return roll_call_->news();
}

double Monitor::seconds_since_asked() {
  const std::scoped_lock lock(roll_mutex_);
  return running_time() - roll_call_->last_asked();
}

double Monitor::roll_seconds() const { return std::min(watchdog_.timeout() / 8, 5.0); }

// Ranks that were blocked on their streams can answer only once NCCL has been aborted.
double Monitor::roll_seconds_after_abort() const { return std::max(roll_seconds(), 2.0); }

double Monitor::turn() const {
  const auto bits = [](int value) { return std::bit_width(static_cast<unsigned>(value)); };
  return static_cast<double>(bits(rank())) / (bits(size()) + 1);
}

}  // namespace lockstep::detail::inline control
