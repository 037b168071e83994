#pragma once

#include <lockstep/team.hpp>

#include <array>
#include <csignal>
#include <memory>

namespace lockstep {

namespace detail {
inline namespace job {
class StopState;
}
}  // namespace detail

/// Signals, such as `{SIGTERM, SIGINT}`. Entries that are 0 are ignored.
using Signals = std::array<int, 8>;

struct StopOptions {
  const char* file = nullptr;  ///< Stop once rank 0 sees this file. LOCKSTEP_STOP_FILE
  int signal = SIGUSR1;        ///< Stop when any rank gets it. 0 installs no handler.
  double time_limit = 0;       ///< Seconds from now by which the job must end. LOCKSTEP_TIME_LIMIT
  /// Seconds of those to leave for the last save. By default a tenth, and at most 5 minutes.
  double reserve = 0;
  Signals signals = {};  ///< Further signals that act as `signal` does, such as SIGTERM.
};

enum class StopReason : int { none, caller, signal, file, time_limit };

LOCKSTEP_API const char* name_of(StopReason reason);

/// Turns a request that reaches any one rank into a stop at the same step on all.
class LOCKSTEP_API Stop {
 public:
  /// Collective. The signal handler only sets a flag, and chains to the host program's.
  explicit Stop(Team& team, const StopOptions& options = {}) : Stop(team, detail::sized(options)) {}
  ~Stop() = default;
  Stop(Stop&&) noexcept = default;
  Stop& operator=(Stop&&) noexcept = default;
  Stop(const Stop&) = delete;
  Stop& operator=(const Stop&) = delete;

  /// Collective, once between steps. It reads the vote that the previous call started, so it does
  /// not make ranks wait for each other. Once true, it stays true. It also advances the commit of a
  /// checkpoint that is being saved.
  bool requested();
  /// Asks for a stop from this rank, on any thread.
  void request();
  /// Why `requested` returned true.
  [[nodiscard]] StopReason reason() const;

 private:
  friend struct detail::Access;
  Stop(Team& team, detail::Sized<StopOptions> options);
  std::shared_ptr<detail::StopState> state_;
};

}  // namespace lockstep
