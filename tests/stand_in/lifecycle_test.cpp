// Whole jobs through the real CUDA backend: what they open, allocate and wait for.
#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "base/access.hpp"
#include "base/clock.hpp"
#include "stand_in/fixtures.hpp"
#include "team/team_state.hpp"

namespace lockstep::stand_in {
namespace {

struct Mode {
  const char* name;
  ReplicaOptions replica;
  OptimizerOptions optimizer;
};

void check_whole_job(Team& team, const Mode& mode, const std::string& folder) {
  BOOST_TEST_INFO_SCOPE(folder);
  Learner first(team, folder, mode.replica, mode.optimizer);
  const Record after_set_up = record();
  first.initialise();
  BOOST_TEST(first.has_taken(0));

  const int allocations = record().allocations;
  for (int step = 0; step < 2; ++step) first.step();
  BOOST_TEST(record().allocations == allocations);
  first.checkpoints.save(2);
  first.step();
  first.checkpoints.wait();
  first.model.check_identical();
  BOOST_TEST(first.has_taken(3));

  BOOST_TEST(first.checkpoints.restore());
  BOOST_TEST(first.has_taken(2));
  first.step();
  BOOST_TEST(first.has_taken(3));
  BOOST_TEST(record().waits == after_set_up.waits, fmt::format("{}", record().waits));
}

}  // namespace

BOOST_FIXTURE_TEST_SUITE(lifecycle, FreshMachine)

BOOST_AUTO_TEST_CASE(a_job_uses_one_gpu_and_never_waits_for_all_of_it) {
  const std::vector<Mode> modes = {{"plain"},
                                   {"sharded", {}, {.shard = Sharding::on, .clip = 1e9}},
                                   {"compressed", {.compress = Compression::bf16}},
                                   {"reproducible", {.reproducible = true}}};
  for (const TransportKind transport : std::set{best_transport(), TransportKind::mpi}) {
    {
      Team team(MPI_COMM_WORLD, {.transport = transport});
      for (const Mode& mode : modes) {
        check_whole_job(team, mode, fmt::format("{}-{}", name_of(transport), mode.name));
      }
    }
    BOOST_TEST(leaves_clean({local_rank}));
  }
}

BOOST_AUTO_TEST_CASE(a_checkpoint_of_all_the_gpus_restores_on_fewer) {
  {
    Team team(MPI_COMM_WORLD);
    Learner learner(team, "run", {}, {.shard = Sharding::on});
    learner.initialise();
    learner.step();
    learner.checkpoints.save(1);
  }
  MPI_Comm few = split(test::rank() < 3 ? 0 : 1);
  if (test::rank() < 3) {
    Team team(few);
    Learner learner(team, "run");
    BOOST_TEST(learner.checkpoints.restore());
    BOOST_TEST(learner.has_taken(1));
  }
  BOOST_TEST(leaves_clean({local_rank}));
}

BOOST_AUTO_TEST_CASE(a_tensor_that_nearly_fills_the_gpu_replicates_beside_a_tiny_one) {
  constexpr std::int64_t count = 10 * mebibyte;
  for (const TransportKind transport : std::set{best_transport(), TransportKind::mpi}) {
    reset({.bytes_per_gpu = (count * size_of(f32)) + mebibyte});
    Team team(MPI_COMM_WORLD, {.transport = transport});
    const auto large = allocate_floats(count);
    launch(nullptr, [&] { std::fill_n(large.get(), count, static_cast<float>(team.rank())); });
    Replica model(team, {buffer("tiny", f32, {1}), buffer("large", f32, {count}).at(large.get())});
    model.replicate(2);

    bool replicated = false;
    launch(nullptr, [&] { replicated = std::count(large.get(), large.get() + count, 2) == count; });
    cudaStreamSynchronize(nullptr);
    BOOST_TEST(replicated);
    BOOST_TEST(model.values(1) == large.get());
  }
}

BOOST_AUTO_TEST_CASE(a_team_reports_what_it_holds) {
  Team team(MPI_COMM_WORLD);
  Replica model(team, {parameter("weight", bf16, {1000, 1000})});
  const Optimizer optimizer(model, AdamW{});
  std::int64_t reported = 0;
  for (const MemoryUse& use : team.memory()) reported += use.device_bytes;
  BOOST_TEST(reported == record().bytes[local_rank]);
}

BOOST_AUTO_TEST_CASE(a_full_gpu_on_one_rank_is_an_error_on_all) {
  if (test::rank() == 1) reset({.bytes_per_gpu = 6 * mebibyte});
  {
    Team team(MPI_COMM_WORLD);
    CHECK_ERROR(Replica(team, {parameter("weight", f32, {mebibyte})}), out_of_memory, "on GPU");
  }
  BOOST_TEST(record().unreleased == 0);
}

BOOST_AUTO_TEST_CASE(a_rank_that_gives_up_frees_the_streams_of_the_others) {
  {
    Team team(MPI_COMM_WORLD);
    Learner learner(team, "run");
    const auto step_and_wait = [&] {
      learner.step();
      std::ignore = learner.model.loss();
      team.wait();
    };
    if (team.rank() == 1) {
      team.fail("out of patience");
    } else {
      CHECK_ERROR(step_and_wait(), peer_failed, "out of patience");
    }
  }
  BOOST_TEST(record().contexts == std::set{local_rank});
}

BOOST_AUTO_TEST_CASE(a_bucket_that_left_early_is_under_the_deadline_before_the_step_ends) {
  if (best_transport() != TransportKind::nccl) return test::skip("this build has no NCCL");
  constexpr double timeout = 3;
  Team team(split(test::rank() / 2), {.abort_when_stuck = false, .timeout = timeout});
  Replica model(team, {parameter("w", f32, {mebibyte})});
  if (team.size() == 2 && team.rank() == 0) {
    model.begin();
    model.ready(0);
    // As a host does whose launches have filled the GPU's queue, it waits outside the library.
    std::this_thread::sleep_for(std::chrono::duration<double>(timeout + 2));
    CHECK_ERROR(model.begin(), timeout, "for the GPU to finish the reduction of replica");
  }
  MPI_Barrier(MPI_COMM_WORLD);
  team.fail("the case is over");
}

BOOST_AUTO_TEST_CASE(a_trace_times_whole_steps_and_a_thousand_gpu_spans_a_second) {
  constexpr int steps = 2000;
  const std::string path = test::scratch() / std::to_string(test::rank());
  const double start = detail::now();
  {
    Team team(MPI_COMM_SELF, {.trace = path.c_str()});
    detail::TeamState& state = *detail::Access::state(team);
    for (int step = 0; step < steps; ++step) {
      for (const char* name : {"first", "second"}) {
        const detail::Tracer::StreamSpan span(state.tracer(), name, nullptr);
      }
      state.end_step();
    }
    state.streams().wait_for(nullptr);
  }
  const double seconds = detail::now() - start;

  int first = 0;
  int second = 0;
  std::string process;
  std::ifstream trace(path);
  for (std::string line; std::getline(trace, line);) {
    first += line.find("\"first\"") != std::string::npos ? 1 : 0;
    second += line.find("\"second\"") != std::string::npos ? 1 : 0;
    if (line.find("process_name") != std::string::npos) process = line;
  }
  BOOST_TEST(first == second);
  BOOST_TEST(first + second >= 1000);
  BOOST_TEST(first + second <= 1050 + (1000 * seconds));
  const std::string untimed = fmt::format("\"untimed_gpu_spans\":{}}}", 2 * (steps - first));
  BOOST_TEST(process.find(untimed) != std::string::npos, process);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace lockstep::stand_in
