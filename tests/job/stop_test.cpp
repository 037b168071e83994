#include <lockstep/lockstep.h>
#include <lockstep/replica.hpp>
#include <lockstep/stop.hpp>

#include <cmath>
#include <cstddef>
#include <fstream>
#include <optional>
#include <thread>

#include "base/access.hpp"
#include "base/teardown.hpp"
#include "support/test.hpp"
#include "team/team_state.hpp"

TEST_LAUNCHES("cpu:1,3 two-hosts:4");

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;
using Action = struct sigaction;

constexpr int never = 2000;

/// Calls `during(step)` for each step until the stop, and returns their number, which it checks to
/// be the same on all ranks.
template <class Function>
int steps_until(Stop& stop, Function during) {
  int steps = 0;
  while (steps < never && !stop.requested()) during(steps++);
  int most = steps;
  MPI_Allreduce(MPI_IN_PLACE, &most, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  BOOST_TEST(steps == most);
  return steps;
}

bool is_last_rank() { return rank() == size() - 1; }

Action action_for(int signal) {
  Action action{};
  sigaction(signal, nullptr, &action);
  return action;
}

volatile std::sig_atomic_t host_calls = 0;

void count_call(int /*signal*/) { host_calls = host_calls + 1; }

/// Sets a signal's handler aside while it lives: MPICH has one of its own for SIGUSR1.
class DefaultAction {
 public:
  explicit DefaultAction(int signal) : signal_(signal), before_(action_for(signal)) {
    std::signal(signal, SIG_DFL);
  }
  ~DefaultAction() { sigaction(signal_, &before_, nullptr); }
  DefaultAction(const DefaultAction&) = delete;
  DefaultAction& operator=(const DefaultAction&) = delete;

 private:
  int signal_;
  Action before_;
};

BOOST_AUTO_TEST_SUITE(stop_requests)

BOOST_AUTO_TEST_CASE(nothing_stops_a_run_unasked) {
  Team team(MPI_COMM_WORLD);
  Stop stop(team, {.time_limit = 3600});
  BOOST_TEST(steps_until(stop, [](int) {}) == never);
  BOOST_TEST((stop.reason() == StopReason::none));
}

BOOST_AUTO_TEST_CASE(a_request_from_any_rank_and_thread_stops_all_one_step_later) {
  Team team(MPI_COMM_WORLD);
  for (int asker = 0; asker < size(); ++asker) {
    Stop stop(team);
    const int steps = steps_until(stop, [&](int step) {
      if (step == 4 && rank() == asker) std::thread([&] { stop.request(); }).join();
    });
    BOOST_TEST(steps == 6);
    BOOST_TEST(name_of(stop.reason()) == "caller");
    BOOST_TEST(stop.requested());
  }
}

BOOST_AUTO_TEST_CASE(a_signal_to_one_rank_stops_all_its_teams_and_no_later_one) {
  Team team(MPI_COMM_WORLD);
  Stop first(team);
  Stop second(team);
  BOOST_TEST(steps_until(first, [](int step) {
               if (step == 2 && is_last_rank()) std::raise(SIGUSR1);
             }) == 4);
  BOOST_TEST(name_of(first.reason()) == "signal");
  BOOST_TEST(steps_until(second, [](int) {}) == 1);
  Stop later(team);
  BOOST_TEST(steps_until(later, [](int) {}) == never);
}

BOOST_AUTO_TEST_CASE(any_of_several_signals_stops_all) {
  Team team(MPI_COMM_WORLD);
  const DefaultAction unhandled(SIGTERM);
  for (const int signal : {SIGUSR1, SIGTERM, SIGUSR2}) {
    Stop stop(team, {.signals = {SIGTERM, 0, SIGUSR2, SIGTERM}});
    if (is_last_rank()) std::raise(signal);
    BOOST_TEST(steps_until(stop, [](int) {}) == 1);
    BOOST_TEST(name_of(stop.reason()) == "signal");
  }
  BOOST_TEST((action_for(SIGTERM).sa_handler == SIG_DFL));
}

BOOST_AUTO_TEST_CASE(c_passes_signals_unless_its_header_predates_them) {
  const DefaultAction unhandled(SIGTERM);
  lockstep_team* team = nullptr;
  BOOST_REQUIRE(lockstep_team_create(MPI_COMM_WORLD, nullptr, &team) == LOCKSTEP_OK);
  lockstep_stop_options options = lockstep_stop_defaults();
  options.signals[7] = SIGTERM;
  for (const std::size_t bytes : {sizeof options, offsetof(lockstep_stop_options, signals)}) {
    options.size = bytes;
    lockstep_stop* stop = nullptr;
    BOOST_TEST(lockstep_stop_create(team, &options, &stop) == LOCKSTEP_OK);
    BOOST_TEST((action_for(SIGTERM).sa_handler != SIG_DFL) == (bytes == sizeof options));
    lockstep_stop_destroy(&stop);
  }
  lockstep_team_destroy(&team);
}

BOOST_AUTO_TEST_CASE(the_hosts_handler_still_runs_and_is_put_back) {
  Team team(MPI_COMM_WORLD);
  host_calls = 0;
  std::signal(SIGUSR2, count_call);
  {
    Stop stop(team, {.signal = SIGUSR2});
    {
      const Stop other(team, {.signal = SIGUSR2});
    }
    std::raise(SIGUSR2);
    BOOST_TEST(host_calls == 1);
    BOOST_TEST(steps_until(stop, [](int) {}) == 1);
  }
  BOOST_TEST((action_for(SIGUSR2).sa_handler == count_call));
  std::signal(SIGUSR2, SIG_DFL);
}

BOOST_AUTO_TEST_CASE(a_host_handler_with_siginfo_gets_it) {
  Team team(MPI_COMM_WORLD);
  host_calls = 0;
  Action action{};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int, siginfo_t* info, void*) { host_calls = info->si_signo; };
  sigaction(SIGUSR2, &action, nullptr);
  {
    const Stop stop(team, {.signal = SIGUSR2});
    std::raise(SIGUSR2);
  }
  BOOST_TEST(host_calls == SIGUSR2);
  std::signal(SIGUSR2, SIG_DFL);
}

BOOST_AUTO_TEST_CASE(signal_zero_installs_no_handler) {
  Team team(MPI_COMM_WORLD);
  const DefaultAction unhandled(SIGUSR1);
  const Stop stop(team, {.signal = 0});
  BOOST_TEST((action_for(SIGUSR1).sa_handler == SIG_DFL));
}

BOOST_AUTO_TEST_CASE(a_file_stops_the_run) {
  Team team(MPI_COMM_WORLD);
  const std::filesystem::path file = scratch() / "arrêt now";
  Stop stop(team, {.file = file.c_str()});
  const int steps = steps_until(stop, [&](int step) {
    if (step == 10 && is_last_rank()) std::ofstream(file) << "";
    std::this_thread::sleep_for(2ms);
  });
  BOOST_TEST((steps > 10 && steps < never));
  BOOST_TEST(name_of(stop.reason()) == "file");
}

BOOST_AUTO_TEST_CASE(a_relative_file_does_not_follow_chdir) {
  const std::filesystem::path before = std::filesystem::current_path();
  Team team(MPI_COMM_WORLD);
  std::filesystem::current_path(scratch());
  std::ofstream("STOP") << "";
  Stop stop(team, {.file = "STOP"});
  std::filesystem::current_path(before);
  BOOST_TEST(steps_until(stop, [](int) {}) == 1);
}

BOOST_AUTO_TEST_CASE(every_call_advances_work_in_the_background) {
  Team team(MPI_COMM_WORLD);
  Stop stop(team);
  int runs = 0;
  const auto hook = detail::Access::state(team)->collectives().on_call().add([&] { ++runs; });
  stop.request();
  for (int call = 1; call <= 3; ++call) {
    BOOST_TEST(stop.requested() == (call > 1));
    BOOST_TEST(runs == call);
  }
}

BOOST_AUTO_TEST_CASE(a_last_vote_that_fails_is_a_teardown_error) {
  if (size() == 1) return skip("needs 2 ranks");
  {
    Team team(MPI_COMM_WORLD);
    std::optional<Stop> stop(team);
    if (!is_last_rank()) stop->requested();
    MPI_Barrier(MPI_COMM_WORLD);
    if (is_last_rank()) team.fail("it never votes");
    stop.reset();
    BOOST_TEST(detail::take_teardown_error().has_value() == !is_last_rank());
  }
  detail::take_teardown_error();
  detail::forgive_teardown_errors();
}

BOOST_AUTO_TEST_CASE(a_time_limit_leaves_its_reserve) {
  Team team(MPI_COMM_WORLD);
  Stop stop(team, {.time_limit = 1000, .reserve = 999.8});
  const int steps = steps_until(stop, [](int) { std::this_thread::sleep_for(20ms); });
  BOOST_TEST(steps <= 10);
  BOOST_TEST(name_of(stop.reason()) == "time limit");
}

BOOST_AUTO_TEST_CASE(a_time_limit_allows_for_slow_steps) {
  Team team(MPI_COMM_WORLD);
  // Steps end 0.3 s apart, and only two fit.
  Stop stop(team, {.time_limit = 1000.8, .reserve = 1000});
  BOOST_TEST(steps_until(stop, [](int) { std::this_thread::sleep_for(300ms); }) <= 2);
}

BOOST_AUTO_TEST_CASE(a_call_does_not_wait_for_the_other_ranks) {
  if (size() == 1) return skip("needs 2 ranks");
  Team team(MPI_COMM_WORLD, {.timeout = 20});
  Stop stop(team);
  // The others only call once rank 0's call has returned.
  if (rank() == 0) BOOST_TEST(!stop.requested());
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() != 0) BOOST_TEST(!stop.requested());
  team.barrier();
  BOOST_TEST(!stop.requested());
}

BOOST_AUTO_TEST_CASE(a_call_inside_a_step_is_refused) {
  Team team(MPI_COMM_WORLD);
  Replica model(team, {parameter("w", f32, {1})});
  Stop stop(team);
  model.begin({.index = rank()});
  CHECK_ERROR(stop.requested(), invalid_state, "Stop::requested()");
  model.finish();
}

BOOST_AUTO_TEST_CASE(bad_stop_options_on_one_rank_are_refused_on_all) {
  Team team(MPI_COMM_WORLD);
  const DefaultAction unhandled(SIGUSR1);
  const auto make = [&](const StopOptions& on_last_rank) {
    const Stop stop(team, is_last_rank() ? on_last_rank : StopOptions{});
  };
  CHECK_ERROR(make({.signal = SIGKILL}), invalid_argument, "cannot be caught");
  CHECK_ERROR(make({.signal = 1000}), invalid_argument, "1000 is not a signal");
  CHECK_ERROR(make({.signals = {SIGUSR2, SIGSTOP}}), invalid_argument, "cannot be caught");
  CHECK_ERROR(make({.time_limit = -1}), invalid_argument, "time limit");
  CHECK_ERROR(make({.time_limit = 10, .reserve = NAN}), invalid_argument, "reserve");
  BOOST_TEST((action_for(SIGUSR1).sa_handler == SIG_DFL));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
