#pragma once

#include <lockstep/team.hpp>

#include <csignal>

namespace lockstep {

namespace detail {
class StopState;
}

struct StopOptions {
  const char* file = nullptr;  ///< Stop once this file exists. LOCKSTEP_STOP_FILE
  int signal = SIGUSR1;        ///< Stop when any rank gets it. 0 installs no handler.
  double time_limit = 0;       ///< Seconds from now by which the job must end. LOCKSTEP_TIME_LIMIT
  double reserve = 0;          ///< Seconds of those to leave for the last save; 0 for an estimate.
};

enum class StopReason : int { none, caller, signal, file, time_limit };

LOCKSTEP_API const char* name_of(StopReason reason);

/// Turns a request that reaches any one rank into a stop at the same step on all.
class LOCKSTEP_API Stop {
 public:
  /// Collective. The signal handler only sets a flag, and chains to the host program's.
  explicit Stop(Team& team, const StopOptions& options = {}) : Stop(team, detail::sized(options)) {}

  /// Collective, once a step. It reads the vote that the previous call started, so it does not
  /// make ranks wait for each other.
  bool requested();
  /// Asks for a stop from this rank, on any thread.
  void request();
  /// Why `requested` returned true.
  [[nodiscard]] StopReason reason() const;

 private:
  Stop(Team& team, detail::Sized<StopOptions> options);
  std::shared_ptr<detail::StopState> state_;
};

}  // namespace lockstep
