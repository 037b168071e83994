#include <lockstep/stop.hpp>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <limits>
#include <list>
#include <optional>
#include <string>

#include "base/access.hpp"
#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/settings.hpp"
#include "base/teardown.hpp"
#include "job/signal_watch.hpp"
#include "team/team_state.hpp"

namespace lockstep {
namespace detail::inline job {
namespace {

/// Says when there is just enough time left to agree on a stop and to save.
class TimeLimit {
 public:
  TimeLimit() = default;
  TimeLimit(double seconds, double reserve) {
    require(std::isfinite(seconds) && seconds >= 0 && std::isfinite(reserve) && reserve >= 0,
            "a time limit and its reserve must be 0 or more seconds, not {} and {}", seconds,
            reserve);
    if (reserve == 0) reserve = std::min(seconds / 10, longest_default_reserve);
    if (seconds > 0) save_by_ = now() + seconds - reserve;
  }

  /// Call it once a step.
  bool is_near() {
    const double time = now();
    if (last_call_) longest_step_ = std::max(longest_step_, time - *last_call_);
    last_call_ = time;
    // The next call comes one step from now, and its vote is read one step after that.
    return time + (2 * longest_step_) >= save_by_;
  }

 private:
  static constexpr double longest_default_reserve = 300;

  double save_by_ = std::numeric_limits<double>::infinity();
  double longest_step_ = 0;
  std::optional<double> last_call_;
};

/// Looks for a file, seldom enough not to burden a parallel file system.
class FileWatch {
 public:
  FileWatch() = default;
  explicit FileWatch(std::string path) : path_(std::move(path)) {}

  bool found() {
    if (path_.empty() || now() < next_look_) return false;
    next_look_ = now() + interval;
    return access(path_.c_str(), F_OK) == 0;
  }

 private:
  static constexpr double interval = 0.25;

  std::string path_;
  double next_look_ = std::numeric_limits<double>::lowest();
};

}  // namespace

class StopState {
 public:
  StopState(std::shared_ptr<TeamState> team, Sized<StopOptions> options) : team_(std::move(team)) {
    team_->collectives().enter("Stop()");
    team_->agreement().agree([&] { watch(unpack(options)); });
    votes_ = team_->monitor().comm().duplicate();
    finalize_hook_.emplace([this] { close(); });
  }

  ~StopState() {
    if (!unwind_.unwinding()) close();
  }

  StopState(const StopState&) = delete;
  StopState& operator=(const StopState&) = delete;

  bool requested() {
    if (team_->monitor().usable()) team_->collectives().on_call().run();
    if (reason_ != StopReason::none) return true;
    team_->monitor().check_collective();
    team_->collectives().require_no_open_step("Stop::requested()");
    reason_ = count_vote();
    if (reason_ != StopReason::none) return true;
    const std::array mine{static_cast<std::int64_t>(own_reason())};
    vote_ = votes_.allreduce(mine, MPI_MAX);
    return false;
  }

  void request() { asked_ = true; }
  [[nodiscard]] StopReason reason() const { return reason_; }

 private:
  void watch(const StopOptions& options) {
    const Settings& settings = team_->settings();
    time_limit_ = {options.time_limit != 0 ? options.time_limit : settings.time_limit,
                   options.reserve};
    if (team_->rank() == 0) {
      file_ = FileWatch(options.file != nullptr ? absolute_path(options.file) : settings.stop_file);
    }
    if (options.signal != 0) signals_.emplace_back(options.signal);
    for (const int signal : options.signals) {
      if (signal != 0) signals_.emplace_back(signal);
    }
  }

  StopReason own_reason() {
    if (time_limit_.is_near()) return StopReason::time_limit;
    if (file_.found()) return StopReason::file;
    if (std::ranges::any_of(signals_, &SignalWatch::arrived)) return StopReason::signal;
    return asked_ ? StopReason::caller : StopReason::none;
  }

  /// The outcome of the vote that is under way, if there is one.
  StopReason count_vote() {
    if (!vote_) return StopReason::none;
    team_->monitor().wait([this] { return vote_->done(); },
                          "every rank to call Stop::requested(), as all must once a step");
    const auto outcome = static_cast<StopReason>(vote_->values<std::int64_t>().front());
    vote_.reset();
    return outcome;
  }

  /// MPI cannot cancel an allreduce, so the communicator is freed only if the last vote finishes.
  /// The wait is brief, because this rank may be leaving `main` with an error.
  void close() noexcept {
    Monitor& monitor = team_->monitor();
    if (!vote_ || !monitor.usable()) return;
    tear_down([&] {
      if (!monitor.wait_briefly([this] { return vote_->done(); })) votes_.abandon();
    });
    vote_.reset();
  }

  std::shared_ptr<TeamState> team_;
  UnwindDetector unwind_;
  TimeLimit time_limit_;
  FileWatch file_;
  std::list<SignalWatch> signals_;
  std::atomic<bool> asked_ = false;
  Comm votes_;
  std::optional<Pending> vote_;
  StopReason reason_ = StopReason::none;
  std::optional<FinalizeHook> finalize_hook_;
};

}  // namespace detail::inline job

using detail::Access;

const char* name_of(StopReason reason) {
  constexpr std::array names{"none", "caller", "signal", "file", "time limit"};
  detail::require_known(reason, StopReason::time_limit, "stop reason");
  return names[static_cast<int>(reason)];
}

Stop::Stop(Team& team, detail::Sized<StopOptions> options)
    : state_(std::make_shared<detail::StopState>(Access::state(team), options)) {}

bool Stop::requested() { return Access::state(*this)->requested(); }

void Stop::request() { Access::state(*this)->request(); }

StopReason Stop::reason() const { return Access::state(*this)->reason(); }

}  // namespace lockstep
