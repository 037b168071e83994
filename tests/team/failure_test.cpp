// Faults that every rank survives, to check its own message. The rest are in test_faults.py.
#include <fmt/format.h>

#include <thread>

#include "base/access.hpp"
#include "support/checks.hpp"
#include "support/test.hpp"
#include "team/team_state.hpp"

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

BOOST_AUTO_TEST_CASE(a_rank_that_gives_up_tells_the_others_why) {
  Team team(MPI_COMM_WORLD);
  if (is_culprit()) team.fail("the mesh {} is tangled");
  BOOST_CHECK(refused(ErrorCode::peer_failed, {culprit(), "gave up: the mesh {} is tangled"},
                      [&] { team.barrier(); }));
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

BOOST_AUTO_TEST_CASE(the_watchdog_frees_a_blocked_caller_who_then_names_the_missing_rank) {
  Team team = hasty_team(1);
  detail::TeamState& state = *detail::Access::state(team);
  if (!is_culprit()) {
    StuckTransport(state.device()).block(state.monitor());
    BOOST_CHECK(refused(ErrorCode::timeout, {"finish the queued call", "Missing: " + culprit()},
                        [&] { team.wait(); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (is_culprit()) team.fail("the case is over");
}

BOOST_AUTO_TEST_CASE(a_background_error_reaches_every_rank) {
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
}

}  // namespace lockstep::test
