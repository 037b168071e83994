// What NCCL does between the GPUs of a real node, and what the library does about it.
#include <dlfcn.h>
#include <sched.h>

#include <atomic>
#include <thread>

#include "stand_in/fixtures.hpp"
#include "support/standard_error.hpp"

namespace {
thread_local std::int64_t yields = 0;
}

extern "C" int sched_yield() noexcept {
  static auto* const real = reinterpret_cast<int (*)()>(dlsym(RTLD_NEXT, "sched_yield"));
  // MPI may yield too. The library is linked into this program, and MPI is not.
  Dl_info caller{};
  Dl_info own{};
  dladdr(__builtin_return_address(0), &caller);
  dladdr(static_cast<const void*>(&real), &own);
  if (caller.dli_fbase == own.dli_fbase) ++yields;
  return real();
}

namespace lockstep::stand_in {
namespace {

using namespace std::chrono_literals;

BOOST_FIXTURE_TEST_SUITE(nccl, FreshMachine)

BOOST_AUTO_TEST_CASE(large_sharded_and_reproducible_buckets_need_no_registered_memory) {
  Team team(split(test::rank() / 3), {.timeout = 60});
  for (const bool reproducible : {false, true}) {
    Replica model(team, {parameter("w", f32, {mebibyte / 2})}, {.reproducible = reproducible});
    Optimizer optimizer(model, SGD{}, {.shard = reproducible ? Sharding::off : Sharding::on});
    model.begin({.index = team.rank()});
    launch(nullptr,
           [gradient = model.gradient<float>(0)] { std::fill_n(gradient, mebibyte / 2, 1); });
    optimizer.step();
    BOOST_TEST(model.gradient_norm() == std::sqrt(mebibyte / 2),
               boost::test_tools::tolerance(1e-6));
  }
  BOOST_TEST(record().registrations == 0);
}

BOOST_AUTO_TEST_CASE(pairs_are_connected_when_a_mode_needs_them_and_not_in_a_step) {
  Team team(MPI_COMM_WORLD);
  for (const Sharding shard : {Sharding::off, Sharding::on}) {
    Replica model(team, {parameter("w", f32, {16})});
    Optimizer(model, SGD{}, {.shard = shard}).step();
    team.wait();
    BOOST_TEST(record().peers.empty());
  }
  // The model is one block, so each rank talks only to that block's owner.
  Replica model(team, {parameter("w", f32, {16})}, {.compress = Compression::bf16});
  Optimizer sharded(model, SGD{}, {.shard = Sharding::on});
  const std::set<int> peers = record().peers;
  auto links = std::ssize(peers);
  team.allreduce(&links, 1);
  BOOST_TEST(links == 2 * (team.size() - 1));
  sharded.step();
  team.wait();
  BOOST_TEST(record().peers == peers);
}

BOOST_AUTO_TEST_CASE(a_reproducible_step_on_one_node_connects_no_more_pairs) {
  if (local_size < test::size()) return test::skip("between nodes, the pairs follow the grains");
  Team team(MPI_COMM_WORLD);
  Replica model(team, {parameter("w", f32, {400'000})}, {.reproducible = true});
  Optimizer optimizer(model, SGD{});
  const std::set<int> peers = record().peers;
  for (const int grains : {1, 3}) {
    for (int grain = 0; grain < grains; ++grain)
      model.begin({.index = (team.rank() * grains) + grain, .last = grain == grains - 1});
    optimizer.step();
  }
  team.wait();
  BOOST_TEST(record().peers == peers);
}

BOOST_AUTO_TEST_CASE(sharding_takes_nccls_own_reduce_scatter_and_allgather) {
  Team team(MPI_COMM_WORLD);
  // With their padding, the tensors fill two pages a rank.
  constexpr std::int64_t page = 16'384;
  const std::int64_t first = ((team.size() - 1) * page) + 100;
  for (const Accumulation accumulation : {Accumulation::exact, Accumulation::in_place}) {
    Replica model(team,
                  {parameter("a", bf16, {first}), parameter("b", bf16, {16'000}),
                   parameter("c", bf16, {team.size() * page})},
                  {.bucket_bytes = team.size() * page * 4, .accumulation = accumulation});
    Optimizer optimizer(model, SGD{.lr = 1}, {.shard = Sharding::on});
    Snapshots snapshots(model);
    const int rooted_before = record().rooted_collectives;
    constexpr std::uint16_t one = 0x3f80, minus_one = 0xbf80;
    model.begin();
    for (TensorId id = 0; id < 3; ++id) {
      launch(nullptr, [one, gradient = model.gradient(id), count = model.tensor(id).count()] {
        std::fill_n(static_cast<std::uint16_t*>(gradient), count, one);
      });
    }
    optimizer.step();
    snapshots.publish(0);
    team.wait();
    BOOST_TEST(record().rooted_collectives == rooted_before);

    std::vector<std::uint16_t> copy(static_cast<std::size_t>(snapshots.bytes() / 2));
    cudaStreamSynchronize(nullptr);
    BOOST_TEST(snapshots.read(copy.data()) == 0);
    cudaStreamSynchronize(nullptr);
    for (TensorId id = 0; id < 3; ++id) {
      const auto begin = copy.begin() + (snapshots.offset(id) / 2);
      BOOST_TEST(std::count(begin, begin + model.tensor(id).count(), minus_one) ==
                 model.tensor(id).count());
    }
  }
}

BOOST_AUTO_TEST_CASE(a_team_of_one_rank_leaks_no_group) {
  Team team(MPI_COMM_SELF, {.transport = TransportKind::nccl});
  Learner learner(team, std::to_string(test::rank()));
  learner.initialise();
  learner.step();
  BOOST_TEST(learner.has_taken(1));
  BOOST_TEST(record().leaked_groups == 0);
}

BOOST_AUTO_TEST_CASE(a_rank_with_no_part_in_an_alltoall_leaks_no_group) {
  Team team(MPI_COMM_WORLD);
  const Number sent(team, 1);
  const Number received(team, 0);
  Counts sends(team.size());
  Counts receives(team.size());
  if (team.rank() == 0) sends[1] = 1;
  if (team.rank() == 1) receives[0] = 1;
  team.alltoall(sent.data.get(), sends, received.data.get(), receives, received.stream.get());
  BOOST_TEST(received.read() == (team.rank() == 1 ? 1 : 0));
  BOOST_TEST(record().leaked_groups == 0);
}

BOOST_AUTO_TEST_CASE(one_rank_may_wait_while_the_others_are_blocked_in_the_next_collective) {
  Team team(MPI_COMM_WORLD, {.abort_when_stuck = false, .timeout = 30});
  const Number number(team, 1);
  // The others come late and leave MPI at once, so that they advance no check.
  std::this_thread::sleep_for(team.rank() * 50ms);
  number.sum();
  if (team.rank() == 0) team.wait();
  number.sum();
  cudaStreamSynchronize(number.stream.get());
  BOOST_TEST(number.read() == team.size() * team.size());
}

BOOST_AUTO_TEST_CASE(a_rank_with_a_core_to_itself_still_yields_it_to_the_proxy_thread) {
  Team team(MPI_COMM_SELF, {.transport = TransportKind::nccl});
  detail::Monitor& monitor = state_of(team).monitor();
  const auto yields_in_a_wait = [&] {
    std::int64_t polls = 0;
    const std::int64_t before = yields;
    monitor.wait([&] { return ++polls == 3200; });
    return yields - before;
  };
  BOOST_TEST(yields_in_a_wait() >= 90);
  monitor.set_crowded(false);
  BOOST_TEST(yields_in_a_wait() == 0);
}

BOOST_AUTO_TEST_CASE(mig_slices_and_hidden_peers_fall_back_to_staging) {
  const std::vector<Setup> setups = {
      {.mig = true}, {.visible = {local_rank}, .peer_access_fails = test::rank() == 1}};
  for (const Setup& setup : setups) {
    MPI_Barrier(MPI_COMM_WORLD);
    reset(setup);
    std::optional<Team> made;
    const std::string warnings =
        test::standard_error_of([&] { made.emplace(MPI_COMM_WORLD, TeamOptions{.timeout = 60}); });
    Team& team = *made;
    for (const char* words : {"staged through the host", setup.mig ? "MIG" : "--gpus-per-node"})
      BOOST_TEST((warnings.find(words) != std::string::npos) == (team.rank() == 0));
    BOOST_TEST((team.transport() == TransportKind::mpi));
    const Number number(team, 1);
    number.sum();
    BOOST_TEST(number.read() == team.size());
  }
}

BOOST_AUTO_TEST_CASE(a_failure_to_connect_on_one_rank_is_an_error_on_all) {
  reset({.peer_access_fails = test::rank() == 1});
  CHECK_ERROR(Team(MPI_COMM_WORLD, {.timeout = 60}), transport, "ncclAllReduce failed");
}

BOOST_AUTO_TEST_CASE(a_graph_of_one_backward_pass_serves_every_grain_but_may_not_hold_begin) {
  for (const bool holds_begin : {false, true}) {
    Team team(split(test::rank() / 3));
    const auto stream = make_stream();
    Replica model(team, {parameter("w", f32, {mebibyte / 2})},
                  {.stream = stream.get(), .grain = Reduction::mean});
    const auto grain = [](int index) {
      return Grain{.index = index, .weight = index + 1.0, .last = index == 2};
    };
    Graph graph;
    const auto accumulate = [&] {
      for (int index = 0; index < 3; ++index) {
        if (!holds_begin || index == 2) model.begin(grain(index));
        if (graph.empty()) {
          capture(stream.get(), graph, [&] {
            if (holds_begin) model.begin(grain(index));
            launch(stream.get(), [gradient = model.gradient<float>(0)] { gradient[0] += 3; });
            model.ready(0);
          });
        }
        replay(graph, stream.get());
      }
      model.finish();
    };
    if (holds_begin) {
      CHECK_ERROR(accumulate(), invalid_state, "begin was captured in a CUDA graph");
      continue;
    }
    accumulate();
    BOOST_TEST(model.gradient_norm() == 3, boost::test_tools::tolerance(1e-6));
    BOOST_TEST(model.weight() == 6 * team.size());
  }
}

BOOST_AUTO_TEST_CASE(other_graphs_that_would_lose_part_of_a_step_are_refused) {
  const auto try_with = [](const std::function<void(Replica&, Graph&)>& step) {
    Team team(MPI_COMM_SELF);
    const auto stream = make_stream();
    Replica model(team, {parameter("w", f32, {1})}, {.stream = stream.get()});
    Graph graph;
    step(model, graph);
  };
  CHECK_ERROR(try_with([](Replica& model, Graph& graph) {
                model.begin();
                capture(model.stream(), graph, [&] { model.add_loss(1); });
                model.finish();
              }),
              invalid_state, "add_loss was captured");
  CHECK_ERROR(try_with([](Replica& model, Graph& graph) {
                model.begin({.last = false});
                model.begin({.index = 1});
                capture(model.stream(), graph, [&] { model.finish(); });
              }),
              invalid_state, "finish was captured");
  // A step in two graphs loses nothing.
  try_with([](Replica& model, Graph& graph) {
    capture(model.stream(), graph, [&] { model.begin({.weight = 5}); });
    capture(model.stream(), graph, [&] { model.finish(); });
    replay(graph, model.stream());
    BOOST_TEST(model.weight() == 5);
  });
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::stand_in
