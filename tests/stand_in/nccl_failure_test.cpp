// How a failure reaches the other ranks of a team on NCCL, ahead of the garbage that its abort
// sends.
#include <thread>

#include "stand_in/fixtures.hpp"

namespace lockstep::stand_in {
namespace {

using namespace std::chrono_literals;

/// A sum that one rank never joins. Rank 0 is the one that adds up, and sends the result to all.
struct StuckSum {
  /// Without a relay, it is as if MPI's thread level were below `MPI_THREAD_MULTIPLE`.
  StuckSum(int absent, bool has_relay) : is_absent(test::rank() == absent) {
    if (watchdog().spans_nodes() && !has_relay) watchdog().span_nodes({});
    team.barrier();
    if (!is_absent) number.sum();
  }
  ~StuckSum() {
    MPI_Barrier(MPI_COMM_WORLD);
    team.fail("the case is over");
  }
  StuckSum(const StuckSum&) = delete;
  StuckSum& operator=(const StuckSum&) = delete;

  detail::Watchdog& watchdog() { return state_of(team).monitor().watchdog(); }
  /// As the watchdog's thread would, with no call into MPI.
  void fail_silently() { watchdog().fail({ErrorCode::device, "a link is down"}); }
  void block_on_stream() const { cudaStreamSynchronize(number.stream.get()); }
  void expect_failure() const {
    CHECK_ERROR(std::ignore = number.read(), peer_failed, "a link is down");
  }

  bool is_absent;
  Team team{MPI_COMM_WORLD};
  Number number{team, 1};
};

BOOST_FIXTURE_TEST_SUITE(nccl_failures, FreshMachine)

BOOST_AUTO_TEST_CASE(an_abort_frees_ranks_outside_the_library_and_none_returns_garbage) {
  StuckSum sum(test::size() - 1, true);
  if (test::rank() == 0) sum.fail_silently();
  if (test::rank() == 0 || sum.is_absent) return;
  if (test::rank() % 2 == 0) sum.block_on_stream();
  sum.expect_failure();
}

BOOST_AUTO_TEST_CASE(news_frees_ranks_that_are_all_blocked_on_their_streams) {
  StuckSum sum(0, true);
  if (sum.is_absent) return sum.fail_silently();
  sum.block_on_stream();
  sum.expect_failure();
}

BOOST_AUTO_TEST_CASE(without_a_relay_an_abort_waits_until_the_other_nodes_have_been_told) {
  if (local_size == test::size()) return test::skip("needs two hosts");
  StuckSum sum(test::size() - 1, false);
  const std::vector<std::string>& hosts = state_of(sum.team).monitor().hosts();
  if (test::rank() == 0) {
    sum.fail_silently();
    std::this_thread::sleep_for(2s);  // Long enough for garbage to arrive, if any were sent.
    CHECK_ERROR(sum.team.wait(), device, "a link is down");
  } else if (!sum.is_absent) {
    if (hosts[test::rank()] == hosts[0]) sum.block_on_stream();
    sum.expect_failure();
  }
}

BOOST_AUTO_TEST_CASE(one_nodes_timeout_gives_the_others_no_garbage_and_names_the_missing_rank) {
  if (local_size == test::size()) return test::skip("needs two hosts");
  for (const bool has_relay : {true, false}) {
    StuckSum sum(test::size() - 1, has_relay);
    if (sum.is_absent) continue;
    // The other ranks' work has taken long when rank 0's times out, and is far from its own end.
    sum.watchdog().set_timeout(test::rank() == 0 ? 5 : 16);
    sum.block_on_stream();
    CHECK_ERROR(std::ignore = sum.number.read(), timeout,
                fmt::format("Missing: rank {} (", test::size() - 1));
  }
}

BOOST_AUTO_TEST_CASE(an_exception_that_ends_one_ranks_team_gives_no_other_garbage) {
  const auto sum_and_read = [] {
    std::optional<Number> number;  // Freeing it would wait for the sum, so it outlasts the team.
    Team team(MPI_COMM_WORLD);
    number.emplace(team, 1);
    team.barrier();
    if (team.rank() < team.size() - 1) {
      number->sum();
      if (team.rank() == 0) throw std::domain_error("the program's own");
      CHECK_ERROR(std::ignore = number->read(), peer_failed, "left the team without closing it");
    }
    MPI_Barrier(MPI_COMM_WORLD);
    team.fail("the case is over");
  };
  try {
    sum_and_read();
  } catch (const std::domain_error&) {
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

BOOST_AUTO_TEST_CASE(a_step_that_blocks_inside_nccl_times_out_and_the_communicator_outlives_it) {
  Team team(split(test::rank() / 2), {.abort_when_stuck = false});
  const Number number(team, 1);
  if (team.size() == 2 && team.rank() == 0) {
    detail::TeamState& state = state_of(team);
    state.monitor().watchdog().set_timeout(1);
    const std::array to_the_other = {detail::Range{number.data.get(), 4, 1}};
    CHECK_ERROR(
        state.monitor().run(state.transport().alltoall(to_the_other, {}, number.stream.get())),
        timeout, "ncclSend or ncclRecv has not returned");
  }
  MPI_Barrier(MPI_COMM_WORLD);
  team.fail("the case is over");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::stand_in
