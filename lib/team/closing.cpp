// The end of a team. All ranks meet there, to compare their last calls, to write the trace, and
// because NCCL ends collectively.
//
// A destructor cannot tell an orderly end from a `return 1` in `main`, after which the other ranks
// never come. So it waits only briefly. If any rank stops waiting, all put the team aside, and
// close it when they next make a team together, or in `MPI_Finalize`. A process that exits before
// that ends the job at once.
#include <cmath>
#include <list>

#include "base/teardown.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail {
namespace {

constexpr double brief_seconds = 3;

struct Postponed {
  std::mutex mutex;
  std::list<TeamState*> teams;
};

/// Never destroyed, because a static team may end after it would be.
Postponed& postponed() {
  static auto* const list = new Postponed;
  return *list;
}

/// A rank that has given up has its own way to set the job's status.
void report_closing_error() noexcept {
  const Error error = current_error();
  error.code() == ErrorCode::peer_failed ? warn(error.message()) : fail_teardown(error);
}

}  // namespace

void TeamState::release(TeamState* team) noexcept {
  Monitor& monitor = *team->monitor_;
  if (!team->unwind_.unwinding() && monitor.may_call_mpi()) {
    const double brief = std::min(brief_seconds, monitor.watchdog().timeout() / 5);
    try {
      if (!monitor.failed() && !team->all_arrive_at_end(team->ends_patiently_ ? HUGE_VAL : brief)) {
        const std::scoped_lock lock(postponed().mutex);
        postponed().teams.push_back(team);
        return;
      }
    } catch (...) {
      report_closing_error();
    }
    team->close();
  }
  delete team;
}

bool TeamState::all_arrive_at_end(double patience) {
  if (std::ranges::any_of(steps_.open, &OpenStep::launched)) {
    monitor_->give_up({ErrorCode::invalid_state, "MPI_Finalize came in the middle of a step"});
  }
  monitor_->check_collective();
  CallLog& calls = monitor_->calls();
  calls.record("the team's end (its destructor or MPI_Finalize)");
  bool arrived = false;
  const double end = running_time() + patience;
  monitor_->wait([&] { return (arrived = calls.checked()) || running_time() > end; });
  anyone_left_ = monitor_->comm().allreduce(std::array<std::int64_t, 1>{arrived ? 0 : 1}, MPI_MAX);
  if (!arrived) return false;
  monitor_->wait([&] { return anyone_left_->done(); });
  streams_->drain();
  return anyone_left_->values<std::int64_t>().front() == 0;
}

void TeamState::close() noexcept {
  try {
    if (!monitor_->closed() && !monitor_->announced()) {
      if (!anyone_left_) all_arrive_at_end(HUGE_VAL);
      monitor_->wait([this] { return monitor_->calls().checked() && anyone_left_->done(); });
      tracer_->write(*agreement_);
    }
  } catch (...) {
    report_closing_error();
  }
  monitor_->close();
}

void TeamState::close_postponed() {
  // Once the ranks have voted, every one of them has put the team aside, in the same order.
  const auto can_close = [this](TeamState* team) {
    Monitor& other = *team->monitor_;
    int relation = MPI_UNEQUAL;
    if (other.usable()) MPI_Comm_compare(other.comm().get(), monitor_->comm().get(), &relation);
    return relation == MPI_CONGRUENT;
  };
  while (true) {
    std::unique_lock lock(postponed().mutex);
    const auto found = std::ranges::find_if(postponed().teams, can_close);
    TeamState* const team = found == postponed().teams.end() ? nullptr : *found;
    lock.unlock();
    const bool voted = team != nullptr && team->anyone_left_->done();
    if (agreement_->allreduce(voted ? 1 : 0, MPI_MIN) == 0) return;
    lock.lock();
    postponed().teams.remove(team);
    lock.unlock();
    team->close();
    delete team;
  }
}

TeamState::~TeamState() {
  if (!monitor_->closed() || (monitor_->failed() && mpi_is_running())) {
    warn_on_error([this] { finalize_hook_->bequeath(monitor_->leave()); });
  }
  monitor_->watchdog().unwatch();
  transports_.gpu.reset();
}

}  // namespace lockstep::detail
