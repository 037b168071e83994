// Making a team, and living beside the host program.
#include <fmt/format.h>

#include <set>
#include <thread>

#include "base/access.hpp"
#include "support/checks.hpp"
#include "support/test.hpp"
#include "team/team_state.hpp"
#include "team/variable.hpp"

TEST_LAUNCHES("threads shm:2,3 mpi:3 two-hosts:3");

namespace lockstep::test {
namespace {

bool is_last() { return rank() == size() - 1; }

int sum_of_ones(Team& team) {
  int sum = 1;
  team.allreduce(&sum, 1);
  return sum;
}

}  // namespace

BOOST_AUTO_TEST_CASE(a_team_knows_its_nodes) {
  Team team(MPI_COMM_WORLD);
  std::vector<std::size_t> hosts(size());
  const std::size_t mine = std::hash<std::string>()(team.host());
  team.allgather(&mine, hosts.data(), 1);
  BOOST_TEST(team.local_rank() == std::count(hosts.begin(), hosts.begin() + rank(), mine));
  BOOST_TEST(team.local_size() == std::ranges::count(hosts, mine));
  BOOST_TEST(team.nodes() == std::set(hosts.begin(), hosts.end()).size());
  BOOST_TEST(team.gpu() == -1);
  BOOST_TEST(team.audit().empty());
}

BOOST_AUTO_TEST_CASE(sibling_teams_are_independent_and_outlive_their_communicator) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank() % 2, -rank(), &half);
  Team team(half, {.parent = MPI_COMM_WORLD});
  MPI_Comm_free(&half);
  BOOST_TEST(team.rank() == (size() - 1 - rank()) / 2);
  for (int turn = 0; turn <= rank() % 2; ++turn) {
    BOOST_TEST(sum_of_ones(team) == (size() + 1 - (rank() % 2)) / 2);
  }
}

BOOST_AUTO_TEST_CASE(an_option_wins_over_its_variable) {
  const ScopedVariable transport("LOCKSTEP_TRANSPORT", "nccl");
  const ScopedVariable device("LOCKSTEP_DEVICE", "cuda");
  const ScopedVariable timeout("LOCKSTEP_TIMEOUT", "1h");
  const Team team(MPI_COMM_WORLD,
                  {.device = DeviceKind::cpu, .transport = TransportKind::mpi, .timeout = 90});
  BOOST_TEST(detail::Access::state(team)->monitor().watchdog().timeout() == 90);
  BOOST_CHECK(team.transport() == TransportKind::mpi);
}

BOOST_AUTO_TEST_CASE(set_up_fails_on_every_rank_with_the_message_of_one) {
  const std::string last = fmt::format("rank {} (", size() - 1);
  const auto make = [] { const Team team(MPI_COMM_WORLD); };
  {
    const ScopedVariable bad("LOCKSTEP_GRACE", is_last() ? "soon" : "");
    BOOST_CHECK(refused(ErrorCode::invalid_argument, {last, "LOCKSTEP_GRACE=\"soon\""}, make));
  }
  {
    const ScopedVariable different("LOCKSTEP_PIECE", is_last() ? "1KiB" : "");
    BOOST_CHECK(refused(ErrorCode::mismatch, {"LOCKSTEP_PIECE", "1024 on " + last}, make));
  }
  CHECK_ERROR(Team(MPI_COMM_WORLD, {.timeout = is_last() ? -1.0 : 0.0}), invalid_argument,
              "timeout is -1");
  CHECK_ERROR(Team(MPI_COMM_WORLD, {.gpu = is_last() ? 4096 : -1}), device, last);
  CHECK_ERROR(Team(MPI_COMM_WORLD, {.transport = TransportKind::nccl}), unsupported, "on the CPU");
  CHECK_ERROR(Team(MPI_COMM_WORLD, {.trace = "/proc/none/trace.json"}), io,
              "/proc/none/trace.json");
  CHECK_ERROR(Team(MPI_COMM_NULL, {}), invalid_argument, "MPI_COMM_NULL");
}

BOOST_AUTO_TEST_CASE(an_argument_that_all_ranks_get_wrong_leaves_the_team_usable) {
  Team team(MPI_COMM_WORLD);
  int value = 0;
  CHECK_ERROR(team.allreduce(nullptr, 1, f32), invalid_argument, "null pointer");
  CHECK_ERROR(team.allreduce(&value, -1), invalid_argument, "-1 elements");
  CHECK_ERROR(team.allgather(&value, &value, INT64_MAX), invalid_argument, "elements");
  CHECK_ERROR(team.broadcast(&value, 1, size()), invalid_argument, "root");
  CHECK_ERROR(Patience(team, 0), invalid_argument, "positive");
  BOOST_TEST(sum_of_ones(team) == size());
}

BOOST_AUTO_TEST_CASE(a_wait_moves_the_hosts_own_messages) {
  Team team(MPI_COMM_WORLD, {.timeout = 20});
  // Not contiguous, so that MPI cannot finish the transfer without the sender's help.
  constexpr int count = 1 << 18;
  std::vector<int> message(2 * count, rank());
  MPI_Datatype strided = MPI_DATATYPE_NULL;
  MPI_Type_vector(count, 1, 2, MPI_INT, &strided);
  MPI_Type_commit(&strided);
  if (rank() == 0) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(message.data(), 1, strided, size() - 1, 0, MPI_COMM_WORLD, &request);
    team.barrier();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  } else {
    if (is_last())
      MPI_Recv(message.data(), count, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    team.barrier();
  }
  MPI_Type_free(&strided);
  BOOST_TEST(message[count - 1] == (is_last() ? 0 : rank()));
}

BOOST_AUTO_TEST_CASE(two_teams_work_in_two_threads) {
  const auto count_up = [](Team& team, int turns) {
    std::vector<int> values(5000);
    int right = 0;
    for (int turn = 0; turn < turns; ++turn) {
      std::ranges::fill(values, turn);
      team.allreduce(values.data(), std::ssize(values));
      team.barrier();
      right += values.back() == turn * size() ? 1 : 0;
    }
    return right;
  };
  Team first(MPI_COMM_WORLD);
  Team second(MPI_COMM_WORLD);
  int right = 0;
  std::thread other([&] { right = count_up(second, 30); });
  BOOST_TEST(count_up(first, 50) == 50);
  other.join();
  BOOST_TEST(right == 30);
}

BOOST_AUTO_TEST_CASE(steps_are_counted_and_the_slowest_rank_is_found) {
  Team team(MPI_COMM_WORLD);
  detail::TeamState& state = *detail::Access::state(team);
  int hooked = 0;
  auto token = state.steps().on_end.add([&] { ++hooked; });
  state.end_step();
  token.reset();
  state.end_step();
  BOOST_TEST(hooked == 1);
  BOOST_TEST(team.counters().steps == 2);

  BOOST_TEST(team.slowest_rank() == 0);
  state.counters().compute_seconds = rank() == 1 ? 2.5 : 2.4;
  BOOST_TEST(team.slowest_rank() == 1);
}

}  // namespace lockstep::test
