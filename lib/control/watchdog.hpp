#pragma once

#include <lockstep/error.hpp>

#include <condition_variable>
#include <optional>
#include <thread>

#include "base/settings.hpp"
#include "control/failure_board.hpp"
#include "control/failure_report.hpp"

namespace lockstep::detail::inline control {

/// How a watchdog's thread exchanges news of a failure with the ranks of other nodes. Neither call
/// waits for another thread.
struct Relay {
  std::function<std::optional<Error>()> hear;
  /// Calls `Watchdog::note_alerted` once the news has left. Until then it is tried again.
  std::function<void(const Error&)> tell;
};

/// Holds the team's failure, and a thread that enforces the deadline where no wait loop can: while
/// the caller is blocked on its own stream, or inside a call that has no deadline. The thread calls
/// MPI only through a `Relay`. Thread-safe.
class Watchdog {
 public:
  /// `who` names this rank in reports. The calls in `blocking_calls` get the deadline too. The
  /// failures that the thread finds go to `report`, which must outlive it.
  Watchdog(std::string who, const Settings& settings, std::shared_ptr<BlockingCalls> blocking_calls,
           FailureReport& report);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// Throws if the thread could not start. The constructor does not, so that ranks can agree on it.
  void require_running() const;

  [[nodiscard]] double timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = seconds; }

  [[nodiscard]] bool failed() const { return failed_; }
  /// The failure. Asking for it shows that the caller is back in the library, and so not stuck.
  [[nodiscard]] Error failure();
  /// Sets or replaces the failure, tells the node, and aborts the watched transport, unless
  /// `span_nodes` holds that back.
  void fail(const Error& error);
  /// The call that was on the GPU when this thread failed the team, or 0. Only the first to ask
  /// gets it, and is to find out which ranks are missing.
  std::int64_t take_stuck_call();

  /// Watches a transport that queues its work, until `unwatch`.
  void watch(Transport& transport, const std::function<std::unique_ptr<Event>()>& make_event);
  void unwatch();
  /// Starts the deadline of the work now on `stream`, which belongs to call `number`.
  void mark(Stream stream, std::int64_t number, std::string text);

  /// From now on, shares failures with the node's other ranks.
  void use_board(std::unique_ptr<FailureBoard> board);
  /// Takes over a failure that another rank of the node has posted. Returns `failed()`.
  bool failed_on_node();
  /// Says that the team is on several nodes. Garbage from an abort can reach the other nodes, so
  /// from now on an abort waits until they have been told of the failure, or for the timeout at
  /// most. Without a `relay`, only a caller that comes back to the library can tell them, and the
  /// abort that follows a timeout does not wait.
  void span_nodes(std::optional<Relay> relay);
  [[nodiscard]] bool spans_nodes() const { return spans_nodes_; }
  /// Says that all ranks have been sent word of a failure, by a posting or an announcement.
  void note_alerted();
  /// Whether any rank of this node has called `note_alerted`.
  [[nodiscard]] bool others_alerted() const;
  /// Whether, since the last call, work in a team with other nodes has taken a quarter of the
  /// timeout.
  bool take_slow_work() { return slow_work_.exchange(false); }
  /// The team is over, so the others are not to take this process's end for a failure.
  void retire();

  /// While a step is open, `describe` says what it still lacks. Empty once it is finished.
  void set_open_step(std::function<std::string()> describe);

 private:
  struct Mark {
    std::unique_ptr<Event> event;
    std::int64_t call = 0;  ///< 0 while it is not in use.
    std::string text;
  };

  void post(const Error& error);
  void abort_or_hold(const Error& error);
  void check_held_abort(std::unique_lock<std::mutex>& lock);
  void abort_transport();
  /// `fail`, for this thread.
  void fail_with_node(std::unique_lock<std::mutex>& lock, const Error& error);
  void patrol();
  void check_transport(std::unique_lock<std::mutex>& lock);
  /// A timeout that another rank posted may still lack the names of the missing ranks.
  void note_stuck_call(const Error& news);
  void check_open_step();
  void check_blocking_calls();
  void check_for_news(std::unique_lock<std::mutex>& lock);
  void raise(std::unique_lock<std::mutex>& lock, ErrorCode code, const std::string& message);
  void end_process_if_stuck();

  const std::string who_;
  const double grace_;
  const bool may_abort_;
  std::atomic<double> timeout_;
  std::atomic<bool> failed_ = false;

  std::mutex mutex_;
  std::optional<Error> failure_;
  /// When this thread failed the team, if the caller has not come back to the library since.
  std::optional<double> unheeded_since_;
  std::int64_t stuck_call_ = 0;

  std::mutex abort_mutex_;  ///< Keeps the transport alive while it is aborted.
  Transport* transport_ = nullptr;
  Mark oldest_, newest_;
  std::mutex marking_mutex_;  ///< Guards the spare event, which `mark` records.
  std::unique_ptr<Event> spare_event_;
  double oldest_since_ = 0;
  bool warned_ = false;

  std::unique_ptr<FailureBoard> owned_board_;
  std::atomic<FailureBoard*> board_ = nullptr;
  std::optional<double> news_since_;

  std::atomic<bool> spans_nodes_ = false;
  std::atomic<bool> alerted_ = false;
  std::atomic<bool> slow_work_ = false;
  std::optional<Relay> relay_;
  std::optional<double> abort_held_since_;

  const std::shared_ptr<BlockingCalls> blocking_calls_;
  FailureReport& report_;
  std::function<std::string()> open_step_;
  double open_step_since_ = 0;

  bool stopping_ = false;
  std::condition_variable wake_;
  std::exception_ptr start_error_;
  std::thread thread_;
};

}  // namespace lockstep::detail::inline control
