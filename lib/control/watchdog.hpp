#pragma once

#include <lockstep/error.hpp>

#include <condition_variable>
#include <optional>
#include <thread>

#include "base/settings.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail {

/// Holds the team's failure, and a thread that enforces the deadline where no wait loop can: while
/// the caller is blocked on its own stream, or inside a call that has no deadline. The thread makes
/// no MPI call. Thread-safe.
class Watchdog {
 public:
  /// `who` names this rank in reports.
  Watchdog(std::string who, const Settings& settings);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  [[nodiscard]] double timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = seconds; }

  [[nodiscard]] bool failed() const { return failed_; }
  /// The failure. Asking for it shows that the caller is back in the library, and so not stuck.
  [[nodiscard]] Error failure();
  /// Sets or replaces the failure, and aborts the watched transport.
  void fail(const Error& error);
  /// The call that was on the GPU when this thread failed the team, or 0. Only the first to ask
  /// gets it, and is to find out which ranks are missing.
  std::int64_t take_stuck_call();

  /// Watches a transport that queues its work, until `unwatch`.
  void watch(Transport& transport, const std::function<std::unique_ptr<Event>()>& make_event);
  void unwatch();
  /// Starts the deadline of the work now on `stream`, which belongs to call `number`.
  void mark(Stream stream, std::int64_t number, std::string text);

  /// Runs a blocking call that nothing can interrupt, and so may have to end the process.
  void guard(std::string what, const std::function<void()>& call);

  /// While a step is open, `describe` says what it still lacks. Empty once it is finished.
  void set_open_step(std::function<std::string()> describe);

 private:
  struct Mark {
    std::unique_ptr<Event> event;
    std::int64_t call = 0;  ///< 0 while it is not in use.
    std::string text;
  };

  void patrol();
  void check_transport(std::unique_lock<std::mutex>& lock);
  void check_open_step();
  void check_guard();
  void raise(std::unique_lock<std::mutex>& lock, ErrorCode code, const std::string& message);
  void end_process_if_stuck() const;

  const std::string who_;
  const double grace_;
  const bool may_abort_;
  std::atomic<double> timeout_;
  std::atomic<bool> failed_ = false;

  std::mutex mutex_;
  std::optional<Error> failure_;
  std::optional<double> unheeded_since_;  ///< When this thread raised what nobody has asked for.
  std::int64_t stuck_call_ = 0;

  std::mutex abort_mutex_;  ///< Keeps the transport alive while it is aborted.
  Transport* transport_ = nullptr;
  Mark oldest_, newest_;
  double oldest_since_ = 0;
  bool warned_ = false;

  std::string guarded_;
  double guarded_since_ = 0;
  std::function<std::string()> open_step_;
  double open_step_since_ = 0;

  bool stopping_ = false;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace lockstep::detail
