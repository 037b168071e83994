// Faults that every rank survives, to check its own message. The rest are in test_faults.py.
#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "base/access.hpp"
#include "support/checks.hpp"
#include "support/standard_error.hpp"
#include "support/test.hpp"
#include "team/team_state.hpp"
#include "team/variable.hpp"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;

bool is_culprit() { return rank() == size() - 1; }
std::string culprit() { return fmt::format("rank {} (", size() - 1); }

/// A team whose deadline is short from the end of set-up, which a busy machine can draw out.
Team hasty_team(double timeout) {
  Team team(MPI_COMM_WORLD);
  detail::Access::state(team)->monitor().watchdog().set_timeout(timeout);
  return team;
}

/// Like NCCL with a rank missing: its work ends only when it is aborted.
class StuckTransport final : public detail::Transport {
 public:
  using Transport::Transport;

  class Mark final : public detail::Event {
   public:
    explicit Mark(const StuckTransport& transport) : transport_(transport) {}
    void record(Stream /*stream*/) override {}
    bool done() override { return transport_.aborted; }
    void hold(Stream /*stream*/) override {}
    void hold_replays(Stream /*stream*/) override {}
    double seconds_since(Event& /*earlier*/) override { return 0; }

   private:
    const StuckTransport& transport_;
  };

  [[nodiscard]] TransportKind kind() const override { return TransportKind::nccl; }
  detail::Task allreduce(detail::Ranges, DType, Op, Stream) override { return {}; }
  detail::Task broadcast(detail::Ranges, Stream) override { return {}; }
  detail::Task reduce_scatter(detail::Ranges, DType, Op, Stream) override { return {}; }
  detail::Task alltoall(detail::Ranges, detail::Ranges, Stream) override { return {}; }
  std::string background_error() override { return broken ? "the link is down" : ""; }
  void abort() noexcept override { aborted = true; }

  /// Queues a collective, and blocks outside the library as if on the stream.
  void block(detail::Monitor& monitor) {
    monitor.watchdog().watch(*this, [this] { return std::make_unique<Mark>(*this); });
    monitor.calls().record("the queued call");
    monitor.watchdog().mark(nullptr, monitor.calls().latest(), "the queued call");
    while (!aborted) std::this_thread::sleep_for(1ms);
    monitor.watchdog().unwatch();
  }

  std::atomic<bool> broken = false;
  std::atomic<bool> aborted = false;
};

/// Asks the teams that are made during its life for a failure report.
struct Reporting {
  [[nodiscard]] std::string text() const {
    std::string line;
    std::getline(std::ifstream(path), line);
    return line;
  }
  [[nodiscard]] Verdict blames(const std::string& cause, int culprit_rank) const {
    return mentions(text(), {fmt::format(R"("cause":"{}")", cause),
                             fmt::format(R"("ranks":[{}])", culprit_rank)});
  }

  std::string path = scratch() / "report.json";
  ScopedVariable variable{"LOCKSTEP_FAILURE_REPORT", path.c_str()};
};

}  // namespace

BOOST_AUTO_TEST_CASE(different_calls_are_named_on_every_rank_before_data_moves) {
  using Call = std::function<void(Team&, float*)>;
  const std::vector<std::pair<std::string, Call>> deviations = {
      {"allreduce(f32[7], sum)", [](Team& team, float* data) { team.allreduce(data, 7); }},
      {"allreduce(f32[0], sum)", [](Team& team, float* data) { team.allreduce(data, 0); }},
      {"allreduce(i32[8], sum)", [](Team& team, float* data) { team.allreduce(data, 8, i32); }},
      {"allreduce(f32[8], max)", [](Team& team, float* data) { team.allreduce(data, 8, Op::max); }},
      {"broadcast(f32[8], root 1)", [](Team& team, float* data) { team.broadcast(data, 8, 1); }},
      {"barrier()", [](Team& team, float*) { team.barrier(); }},
      {"data is a null pointer", [](Team& team, float*) { team.allreduce(nullptr, 8, f32); }},
  };
  for (const auto& deviation : deviations) {
    Team team(MPI_COMM_WORLD);
    std::vector<float> data(8, 1.0F + static_cast<float>(rank()));
    BOOST_CHECK(refused(
        ErrorCode::mismatch,
        {"allreduce(f32[8], sum) on rank", deviation.first + " on " + culprit()}, [&] {
          is_culprit() ? deviation.second(team, data.data()) : team.allreduce(data.data(), 8);
        }));
    BOOST_CHECK(all_are({data.begin(), data.end()}, 1 + rank()));
    CHECK_ERROR(team.barrier(), mismatch, "different collective calls");
  }
}

BOOST_AUTO_TEST_CASE(an_absent_rank_is_named_and_learns_of_it) {
  Team team = hasty_team(2);
  detail::Access::state(team)->end_step();
  if (is_culprit()) MPI_Barrier(MPI_COMM_WORLD);
  BOOST_CHECK(
      refused(ErrorCode::timeout, {"Missing: " + culprit(), "barrier(), after 1 steps"}, [&] {
        team.barrier();
        team.barrier();  // The late rank passes the first, since the others did arrive.
      }));
  if (!is_culprit()) MPI_Barrier(MPI_COMM_WORLD);
}

BOOST_AUTO_TEST_CASE(patience_outlasts_the_deadline) {
  Team team = hasty_team(1);
  {
    const Patience patience(team, 60);
    if (is_culprit()) std::this_thread::sleep_for(1500ms);
  }
  BOOST_CHECK_NO_THROW(team.barrier());
  BOOST_TEST(detail::Access::state(team)->monitor().watchdog().timeout() == 1);
}

BOOST_FIXTURE_TEST_CASE(a_rank_that_gives_up_tells_the_others_why, Reporting) {
  Team team(MPI_COMM_WORLD);
  if (is_culprit()) team.fail("the mesh {} is tangled");
  BOOST_CHECK(refused(ErrorCode::peer_failed, {culprit(), "gave up: the mesh {} is tangled"},
                      [&] { team.barrier(); }));
  BOOST_CHECK(blames("failed", size() - 1));
}

BOOST_AUTO_TEST_CASE(a_transfer_that_is_cut_off_never_writes_later) {
  Team team(MPI_COMM_WORLD);
  detail::TeamState& state = *detail::Access::state(team);
  std::array<int, 1> value = {rank()};
  const std::array ranges = {detail::Range{value.data(), sizeof value, 1 - rank()}};
  if (rank() == 0) BOOST_TEST(!state.transport().alltoall({}, ranges, nullptr).poll());
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() == 1) state.monitor().run(state.transport().alltoall(ranges, {}, nullptr));
  team.barrier();
  BOOST_TEST(value[0] == rank());
}

BOOST_FIXTURE_TEST_CASE(the_watchdog_frees_a_blocked_caller_who_then_names_the_missing_rank,
                        Reporting) {
  Team team = hasty_team(1);
  detail::TeamState& state = *detail::Access::state(team);
  if (!is_culprit()) {
    StuckTransport(state.device()).block(state.monitor());
    BOOST_CHECK(refused(ErrorCode::timeout, {"finish the queued call", "Missing: " + culprit()},
                        [&] { team.wait(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  BOOST_CHECK(blames("missing", size() - 1));
  if (is_culprit()) team.fail("the case is over");
}

BOOST_FIXTURE_TEST_CASE(a_background_error_reaches_every_rank, Reporting) {
  Team team(MPI_COMM_WORLD);
  detail::TeamState& state = *detail::Access::state(team);
  if (is_culprit()) {
    StuckTransport transport(state.device());
    transport.broken = true;
    transport.block(state.monitor());
  }
  BOOST_CHECK(refused(is_culprit() ? ErrorCode::transport : ErrorCode::peer_failed,
                      {culprit(), "the link is down"},
                      [&] { state.monitor().wait([] { return false; }); }));
  // The rank that notices a broken link need not be the one at fault.
  BOOST_CHECK(mentions(text(), {R"("error":"transport")", R"("ranks":[])"}));
}

BOOST_FIXTURE_TEST_CASE(the_report_names_a_rank_whose_node_saw_it_die, Reporting) {
  Team team(MPI_COMM_WORLD);
  detail::TeamState& state = *detail::Access::state(team);
  auto board = std::make_unique<detail::FailureBoard>(state.topology().node);
  state.monitor().run(board->open(state.monitor().who(), rank()));
  if (is_culprit()) {
    std::thread([&] { board->enter(); }).join();  // To the board, this is the rank's death.
  } else {
    state.monitor().watchdog().use_board(std::move(board));
    if (state.monitor().hosts()[rank()] == state.monitor().hosts().back())
      StuckTransport(state.device()).block(state.monitor());
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (std::ranges::count(state.monitor().hosts(), state.monitor().hosts().back()) > 1)
    BOOST_CHECK(blames("died", size() - 1));
  team.fail("the case is over");
}

BOOST_FIXTURE_TEST_CASE(the_report_that_names_the_fewest_ranks_stays, Reporting) {
  if (rank() != 0) return;
  const std::vector<std::string> hosts = {"a", "b \"\xff", "b \"\xff", "c"};
  const auto offer = [&](const std::string& to, const std::vector<int>& missing) {
    detail::FailureReport(to, 3, hosts)
        .write({ErrorCode::timeout, "late"}, {detail::Blame::Cause::missing, missing});
    return text();
  };
  BOOST_CHECK(mentions(offer(path, {}), {R"("cause":"unknown")"}));
  BOOST_CHECK(mentions(offer(path, {0, 1, 2}), {R"("ranks":[0,1,2])"}));
  const std::string best = offer(path, {1, 2});
  BOOST_CHECK(mentions(best, {R"("ranks":[1,2])", "\"hosts\":[\"b \\\"\uFFFD\"]"}));
  for (const std::vector<int>& no_better : {std::vector<int>{}, {0, 3}, {0, 1, 2}})
    BOOST_TEST(offer(path, no_better) == best);

  const std::string link = path + ".link";
  std::filesystem::create_symlink(path, link);
  BOOST_CHECK(mentions(standard_error_of([&] { offer(link, {1}); }), {"not a regular file"}));
  BOOST_TEST(std::filesystem::is_symlink(link));
}

}  // namespace lockstep::test
