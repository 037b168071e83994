// Keeps a team from hanging: every wait goes through here, under a deadline, and every collective
// call is checked against the other ranks'.
#pragma once

#include <functional>
#include <mutex>

#include "base/hooks.hpp"
#include "control/call_log.hpp"
#include "control/roll_call.hpp"
#include "control/watchdog.hpp"

namespace lockstep::detail::inline control {

class Monitor {
 public:
  /// Collective. It works on a duplicate of `comm`.
  Monitor(MPI_Comm comm, const Settings& settings);

  [[nodiscard]] int rank() const { return comm_.rank(); }
  [[nodiscard]] int size() const { return comm_.size(); }
  /// For agreement inside a collective call. Whatever outlasts a call needs a duplicate.
  [[nodiscard]] const Comm& comm() const { return comm_; }
  /// One for each rank.
  [[nodiscard]] const std::vector<std::string>& hosts() const { return hosts_; }
  /// Such as "rank 3 (node2)".
  [[nodiscard]] const std::string& who() const { return who_; }
  [[nodiscard]] CallLog& calls() { return calls_; }
  [[nodiscard]] Watchdog& watchdog() { return watchdog_; }

  /// Whether this thread may make a collective call, and whether it may call MPI at any time.
  [[nodiscard]] bool may_call_mpi() const;
  [[nodiscard]] bool may_progress_mpi() const;
  [[nodiscard]] bool mpi_is_multithreaded() const { return thread_level_ == MPI_THREAD_MULTIPLE; }

  /// Whether other ranks, or NCCL's proxy thread, may need this core, so that a wait must yield at
  /// every turn. True at first.
  void set_crowded(bool crowded) { crowded_ = crowded; }

  /// For a team on NCCL with several nodes: see `Watchdog::span_nodes`.
  void span_nodes();

  /// Throws the team's failure, if it has one.
  void check();
  /// The same; it also refuses a thread that may not call MPI, and a team that has been closed.
  void check_collective();
  [[nodiscard]] bool failed() const { return watchdog_.failed(); }
  /// Whether the other ranks know of the team's failure.
  [[nodiscard]] bool announced() const { return announced_; }
  [[nodiscard]] bool closed() const { return closed_; }
  /// Whether a destructor may still communicate.
  [[nodiscard]] bool usable() const { return !closed_ && !failed() && may_call_mpi(); }
  /// Fails the team for good, and tells the other ranks.
  void give_up(const Error& error) noexcept;
  /// The team is over: MPI may be gone from now on.
  void close();
  /// Ends the team without waiting for any rank. The result is for `MPI_Finalize`: it tells the
  /// other ranks.
  std::function<void()> leave();

  /// Polls `done`, keeping MPI progressing, until it is true. At the deadline, when another rank
  /// gives up, or when `done` throws, the team fails and this throws. `what` completes "waiting
  /// for", where the current call does not say enough.
  void wait(const std::function<bool()>& done, std::string_view what = {});
  void run(Task task);
  Pending wait(Pending pending);
  /// For destructors. Like `wait_unless_left`, but also returns false after a few seconds.
  bool wait_briefly(const std::function<bool()>& done);
  /// Like `wait`, but returns false as soon as another rank has called `say_left`.
  bool wait_unless_left(const std::function<bool()>& done);
  /// Says that this rank has reached the team's end, and waits there no longer.
  void say_left();
  /// Follows `say_left`. The deadline holds only until the previous rank has said the same, since a
  /// rank that has ended its team may be busy for as long as it likes.
  void wait_after_leaving(const std::function<bool()>& done);
  /// Follows a wait of so many seconds for NCCL. Throws if another rank has failed, since its abort
  /// may be what ended that wait, with garbage for a result.
  void confirm(double waited);

  /// Runs `hook` at every turn of a long wait, until the token is destroyed. It is for work that
  /// the missing rank may itself be waiting for. The hook runs on any thread that waits and may
  /// call MPI, and must not wait, call CUDA, or throw.
  [[nodiscard]] std::shared_ptr<void> on_long_wait(std::function<void()> hook);

 private:
  void wait_slowly(const std::function<bool()>& done, std::string_view what);
  /// Answers other ranks, and throws what they, the call checks or the watchdog have found.
  void attend();
  void run_hooks();
  /// Turns the exception being handled into the team's failure, and throws that.
  [[noreturn]] void escalate();
  [[noreturn]] void throw_failure();
  void announce(const Error& error) noexcept;
  /// Warns the other nodes of an abort, which the watchdog may then make. `announce` follows later,
  /// when a roll call has found the missing ranks.
  void post_to_other_nodes(const Error& error);
  /// What another rank has announced or posted, after listening for so many seconds.
  [[nodiscard]] std::optional<Error> listen_for_failure(double seconds);
  /// Blames the ranks that did not answer the last roll call, unless another rank has reported a
  /// failure, which may have cut that call short.
  void report_missing(const Error& error);
  /// Finds out how the ranks differ in call `number`.
  [[nodiscard]] Error explain_disagreement(std::int64_t number);
  /// Asks every rank about call `number`, for at most `seconds` and while `go_on` is true.
  std::vector<std::string> take_roll(std::int64_t number, double seconds,
                                     const std::function<bool()>& go_on);
  /// Answers other ranks until one reports a failure, `go_on` is false, or `seconds` have passed.
  void listen(double seconds, const std::function<bool()>& go_on);
  /// The failure that another rank reported, if any. Nobody then needs to be told.
  [[nodiscard]] std::optional<Error> take_news();
  [[nodiscard]] double seconds_since_asked();
  [[nodiscard]] double roll_seconds() const;
  [[nodiscard]] double roll_seconds_after_abort() const;
  /// From 0 on rank 0 towards 1. Ranks ask in this order, so that few of them need to.
  [[nodiscard]] double turn() const;

  Comm comm_;
  int thread_level_ = MPI_THREAD_SINGLE;
  /// The thread that makes the collective calls, where MPI allows only one at a time.
  std::atomic<std::thread::id> driver_ = std::this_thread::get_id();
  std::vector<std::string> hosts_;
  std::string who_;
  const std::optional<double> grace_;  ///< Before the job is aborted, if it may be.
  FailureReport failure_report_;
  Watchdog watchdog_;
  CallLog calls_;
  std::recursive_mutex roll_mutex_;
  std::shared_ptr<RollCall> roll_call_;
  std::mutex hook_mutex_;
  Hooks<> hooks_;
  bool crowded_ = true;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> announced_ = false;
};

}  // namespace lockstep::detail::inline control
