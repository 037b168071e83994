// The end of a team. All ranks meet there, to compare their last calls, to write the trace, and
// because NCCL ends collectively.
//
// A destructor cannot tell an orderly end from a `return 1` in `main`, after which the other ranks
// never come. So it waits only briefly. If any rank stops waiting, all put the team aside, and
// close it when they next make a team together, or in `MPI_Finalize`. A process that exits before
// that ends the job at once.
#include <list>

#include "base/teardown.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline team {
namespace {

struct Postponed {
  std::mutex mutex;
  std::list<TeamState*> teams;
};

/// Never destroyed, because a team in a static variable may end after other statics have.
Postponed& postponed() {
  static auto* const list = new Postponed;
  return *list;
}

/// Another rank's failure is only a warning here, because that rank sets the job's exit status.
void report_closing_error() noexcept {
  const Error error = current_error();
  error.code() == ErrorCode::peer_failed ? warn(error.message()) : fail_teardown(error);
}

}  // namespace

void TeamState::release(TeamState* team) noexcept {
  Monitor& monitor = *team->monitor_;
  if (!team->unwind_.unwinding() && monitor.may_call_mpi()) {
    try {
      if (!monitor.failed() && !team->all_arrive_at_end()) {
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

bool TeamState::all_arrive_at_end() {
  if (std::ranges::any_of(steps_.open, &OpenStep::launched)) {
    monitor_->give_up({ErrorCode::invalid_state, "MPI_Finalize came in the middle of a step"});
  }
  monitor_->check_collective();
  CallLog& calls = monitor_->calls();
  calls.record("the team's end (its destructor or MPI_Finalize)");
  const auto all_here = [&] { return calls.checked(); };
  if (ends_patiently_ ? monitor_->wait_unless_left(all_here) : monitor_->wait_briefly(all_here)) {
    // A rank that has stopped waiting votes 1, and only later, so no rank can miss that it did.
    end_vote_ = monitor_->comm().allreduce(std::array<std::int64_t, 1>{0}, MPI_MAX);
    if (monitor_->wait_unless_left([&] { return end_vote_->done(); }) &&
        end_vote_->values<std::int64_t>().front() == 0) {
      streams_->drain();
      ending_ = Ending::together;
      return true;
    }
  }
  monitor_->say_left();
  ending_ = Ending::postponed;
  return false;
}

void TeamState::close() noexcept {
  try {
    if (!monitor_->closed() && !monitor_->announced()) {
      end_patiently();
      if (ending_ == Ending::not_yet) all_arrive_at_end();
      if (ending_ == Ending::postponed) {
        if (!end_vote_)
          end_vote_ = monitor_->comm().allreduce(std::array<std::int64_t, 1>{1}, MPI_MAX);
        // The vote alone does not show that a rank is here: it may have voted from its destructor.
        Pending all_closing = monitor_->comm().allreduce(std::array<std::int64_t, 1>{}, MPI_MAX);
        monitor_->wait_after_leaving(
            [&] { return monitor_->calls().checked() && end_vote_->done() && all_closing.done(); });
        streams_->drain();
      }
      tracer_->write(*agreement_);
    }
  } catch (...) {
    report_closing_error();
  }
  monitor_->close();
}

void TeamState::close_now() {
  close();
  if (monitor_->failed()) monitor_->leave()();
  monitor_->watchdog().unwatch();
}

void TeamState::close_postponed() {
  const auto has_same_ranks = [this](const TeamState* team) {
    const Monitor& other = *team->monitor_;
    int relation = MPI_UNEQUAL;
    if (other.usable()) MPI_Comm_compare(other.comm().get(), monitor_->comm().get(), &relation);
    return relation == MPI_CONGRUENT;
  };
  auto& [mutex, teams] = postponed();
  while (true) {
    std::list<TeamState*> taken;
    {
      const std::scoped_lock lock(mutex);
      const auto found = std::ranges::find_if(teams, has_same_ranks);
      if (found != teams.end()) taken.splice(taken.end(), teams, found);
    }
    const std::array id{taken.empty() ? 0 : taken.front()->id_};
    if (agreement_->first_difference(id) >= 0 || taken.empty()) {
      const std::scoped_lock lock(mutex);
      teams.splice(teams.begin(), taken);
      return;
    }
    taken.front()->close();
    delete taken.front();
  }
}

TeamState::~TeamState() {
  if (!monitor_->closed() || (monitor_->failed() && mpi_is_running())) {
    warn_on_error([this] { finalize_hook_->bequeath(monitor_->leave()); });
  }
  monitor_->watchdog().unwatch();
  const BlockingCalls::Scope scope(*monitor_->comm().blocking_calls(),
                                   "closing the GPUs' transport");
  transports_.gpu.reset();
}

}  // namespace lockstep::detail::inline team
