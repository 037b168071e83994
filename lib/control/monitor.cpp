#include "control/monitor.hpp"

#include <bit>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"

namespace lockstep::detail {
namespace {

/// A rank that has left a call may fail before another has noticed that the call is complete.
constexpr double respite = 0.1;
/// Ranks that were blocked on their streams can answer only once NCCL has been aborted.
constexpr double roll_seconds_after_abort = 2;

/// A yield can cost a whole time slice if anything else runs on the core, so ranks that have a core
/// each yield only after this many idle turns of the wait loop, a few milliseconds.
constexpr std::int64_t turns_between_yields = 4096;
/// A wait this long is for a rank that is busy, and that may have a use for the core.
constexpr double seconds_before_naps = 10;

int thread_level() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level;
}

std::vector<std::string> gather_hosts(const Comm& comm) {
  std::string name(MPI_MAX_PROCESSOR_NAME, '\0');
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "MPI_Get_processor_name");
  Pending names = comm.allgather(name);
  while (!names.done()) std::this_thread::yield();
  std::vector<std::string> hosts(comm.size());
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
    hosts[rank] = &names.bytes()[rank * name.size()];
  }
  return hosts;
}

/// A peer on another core usually arrives sooner than a call into MPI returns.
bool poll_briefly(const std::function<bool()>& done) {
  for (int polls = 0; polls < 32; ++polls) {
    if (done()) return true;
  }
  return false;
}

/// The failure as other ranks are to throw it. Verdicts on the whole team travel unchanged.
Error as_news(const Error& error, std::string_view who) {
  using enum ErrorCode;
  const ErrorCode code = error.code();
  if (code == timeout || code == mismatch || code == peer_failed) return error;
  return {peer_failed, fmt::format("{} failed: {}", who, error.message())};
}

}  // namespace

Monitor::Monitor(Comm comm, const Settings& settings)
    : comm_(std::move(comm)),
      thread_level_(thread_level()),
      hosts_(gather_hosts(comm_)),
      who_(describe_ranks(std::array{rank()}, hosts_)),
      calls_(comm_.duplicate()),
      roll_call_(std::make_shared<RollCall>(comm_.duplicate())),
      watchdog_(who_, settings) {}

bool Monitor::may_call_mpi() const {
  return thread_level_ == MPI_THREAD_SERIALIZED ? !closed_ : may_progress_mpi();
}

bool Monitor::may_progress_mpi() const {
  return !closed_ && (mpi_is_multithreaded() || driver_ == std::this_thread::get_id());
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
}

std::function<void()> Monitor::leave() {
  comm_.abandon();
  closed_ = true;
  if (!failed()) {
    watchdog_.fail({ErrorCode::peer_failed,
                    fmt::format("{} left the team without closing it, as when an exception ends "
                                "its life. Look for that rank's own message.",
                                who_)});
  }
  return [roll_call = roll_call_, known = announced(), news = as_news(watchdog_.failure(), who_)] {
    if (!known) roll_call->announce(news);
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

void Monitor::wait_slowly(const std::function<bool()>& done, std::string_view what) {
  const double start = now();
  bool finished = false;
  const auto unfinished = [&] { return !(finished = finished || poll_briefly(done)); };
  const auto ask = [&] {
    if (!may_progress_mpi()) return std::string();
    return " " + describe_roll(take_roll(calls_.latest(), roll_seconds(), unfinished), hosts_);
  };
  const auto report = [&](std::string_view roll) {
    return fmt::format("{} has waited {:.3g} s{}{} in {}, after {} steps.{}", who_, now() - start,
                       what.empty() ? "" : " for ", what, calls_.describe(calls_.latest()),
                       calls_.steps(), roll);
  };

  bool warned = false;
  std::optional<std::string> last_roll;
  std::int64_t turns = 0;
  do {
    attend();
    const double waited = now() - start;
    const double timeout = watchdog_.timeout();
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
      fail(ErrorCode::timeout,
           "{} If the wait is expected, raise LOCKSTEP_TIMEOUT or use a Patience scope.",
           report(*last_roll));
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
  // The watchdog cannot call MPI, so what it found still lacks the names of the missing ranks.
  if (const std::int64_t number = may_progress_mpi() ? watchdog_.take_stuck_call() : 0) {
    const auto answers =
        take_roll(number, std::max(roll_seconds(), roll_seconds_after_abort), [] { return true; });
    error = take_news().value_or(
        Error(error.code(), fmt::format("{}, after {} steps. {}", error.message(), calls_.steps(),
                                        describe_roll(answers, hosts_))));
    watchdog_.fail(error);
  }
  announce(error);
  throw Error(error);
}

Error Monitor::explain_disagreement(std::int64_t number) {
  // Every rank sees the disagreement. Rank 0 explains it to all, unless it is held up.
  const auto always = [] { return true; };
  const double seconds = std::max(roll_seconds(), roll_seconds_after_abort);
  if (rank() > 0) listen((1 + turn()) * seconds, always);
  if (auto news = take_news()) return *news;
  const std::vector<std::string> answers = take_roll(number, seconds, always);
  if (auto news = take_news()) return *news;
  return {ErrorCode::mismatch,
          fmt::format("ranks made different collective calls, after {} steps. {} Every rank must "
                      "make the same calls in the same order.",
                      calls_.steps(), describe_roll(answers, hosts_))};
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
  for (const double end = now() + seconds; now() < end; std::this_thread::yield()) {
    roll_call_->serve(calls_);
    if (roll_call_->news() || !go_on()) return;
  }
}

std::optional<Error> Monitor::take_news() {
  const std::scoped_lock lock(roll_mutex_);
  if (roll_call_->news()) announced_ = true;
  return roll_call_->news();
}

double Monitor::seconds_since_asked() {
  const std::scoped_lock lock(roll_mutex_);
  return now() - roll_call_->last_asked();
}

double Monitor::roll_seconds() const { return std::min(watchdog_.timeout() / 8, 5.0); }

double Monitor::turn() const {
  const auto bits = [](int value) { return std::bit_width(static_cast<unsigned>(value)); };
  return static_cast<double>(bits(rank())) / (bits(size()) + 1);
}

}  // namespace lockstep::detail
