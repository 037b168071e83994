// Usage: scenarios NAME. Programs that go wrong as users' do, mostly on the last rank.
#include <fmt/format.h>

#include <lockstep/lockstep.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <lockstep/lockstep.hpp>
#include <map>
#include <set>
#include <thread>

#include "base/access.hpp"
#include "support/array.hpp"
#include "support/gpu.hpp"
#include "team/team_state.hpp"

namespace {

namespace ls = lockstep;
using namespace std::chrono_literals;

bool last_in_world() {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return rank == size - 1;
}

/// LOCKSTEP_TIMEOUT holds only once the team is made, since NCCL can take long to start on a busy
/// GPU.
ls::Team make_team() {
  ls::Team team(MPI_COMM_WORLD, {.timeout = 50});
  if (const char* const seconds = std::getenv("LOCKSTEP_TIMEOUT"))
    ls::detail::Access::state(team)->monitor().watchdog().set_timeout(std::stod(seconds));
  return team;
}

/// A team that has an array of ones to sum on its device.
struct Job {
  ls::Team team = make_team();
  ls::test::Array array{team, ls::f32, ls::test::filled(64, 1)};

  void sum(std::int64_t count = 64) { team.allreduce(array.data(), count, ls::f32); }
  void sum_and_wait(std::int64_t count = 64) {
    sum(count);
    team.wait();
  }
  void report() const {
    fmt::print("sum {} on {}\n", array.numbers().front(), name_of(team.transport()));
  }
};

void healthy() {
  Job job;
  job.sum_and_wait();
  job.report();
}

void different_counts() {
  Job job;
  job.sum_and_wait(last_in_world() ? 32 : 64);
}

void stopped() {
  Job job;
  job.sum_and_wait();
  job.team.barrier();
  if (last_in_world()) std::raise(SIGSTOP);
  job.sum_and_wait();
}

void blocked_on_stream() {
  Job job;
  if (last_in_world()) std::raise(SIGSTOP);
  job.sum();
  ls::test::gpu::synchronize(nullptr);
  job.team.wait();
}

void late() {
  Job job;
  if (last_in_world()) std::this_thread::sleep_for(4s);
  job.sum_and_wait();
}

void never_makes_the_team() {
  if (last_in_world()) std::raise(SIGSTOP);
  const ls::Team team(MPI_COMM_WORLD);
}

void throws_and_finalizes() {
  try {
    Job job;
    if (last_in_world()) throw std::domain_error("the mesh is tangled");
    job.sum_and_wait();
  } catch (const std::domain_error& error) {
    fmt::print(stderr, "caught: {}\n", error.what());
  }
}

void leaves_early() {
  Job job;
  if (!last_in_world()) job.sum_and_wait();
}

void finalizes_early() {
  Job job;
  if (last_in_world()) MPI_Finalize();
  job.sum_and_wait();
}

void outlives_mpi() {
  Job job;
  job.sum();
  MPI_Finalize();
  job.report();
  try {
    job.sum();
  } catch (const ls::Error& error) {
    fmt::print("{}\n", error.what());
  }
}

void other_thread() {
  Job job;
  const auto on_a_thread = [](const std::function<void()>& action) {
    std::thread([&] {
      try {
        action();
      } catch (const ls::Error& error) {
        fmt::print("{}\n", error.what());
      }
    }).join();
  };
  on_a_thread([&] { job.sum(); });
  on_a_thread([] { const Job second; });
  job.sum_and_wait();
  on_a_thread([&] { job.report(); });
}

/// The watchdog's last resort: a call that never returns, and that nothing can interrupt.
void stuck_for_good() {
  const Job job;
  const auto calls = ls::detail::Access::state(job.team)->monitor().comm().blocking_calls();
  {
    const ls::detail::BlockingCalls::Scope scope(*calls, "the blocking call");
    std::this_thread::sleep_for(3s);
  }
  job.report();
}

void large_allocation() {
  Job job;
  const auto allocation = ls::detail::Access::state(job.team)->allocate(64 << 20, "gradients");
  std::memset(allocation.memory.get(), 1, 64 << 20);
  fmt::print("shared {}\n", allocation.shared);
}

/// What `main` is to return at once, without `MPI_Finalize`, if it is not 0.
int early_status = 0;

void returns_from_main() {
  Job job;
  const ls::Replica model(job.team, {ls::parameter("w", ls::f32, {4})});
  ls::Stop stop(job.team);
  const ls::Checkpoints checkpoints(job.team, "run");
  std::ignore = stop.requested();
  if (last_in_world()) {
    early_status = 1;
  } else {
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

/// The commit needs the other ranks, which wait in their next call.
void returns_during_a_save(int leaver) {
  Job job;
  ls::Replica model(job.team, {ls::parameter("w", ls::f32, {1'000'000})});
  ls::Checkpoints checkpoints(job.team, "run");
  checkpoints.track(model);
  checkpoints.save(1);
  if (job.team.rank() == leaver) {
    early_status = 1;
  } else {
    job.sum_and_wait();
  }
}

void exits_beside_a_static_team() {
  static std::optional<ls::Team> team;
  team.emplace(MPI_COMM_WORLD);
  if (last_in_world()) std::exit(1);
  MPI_Barrier(MPI_COMM_WORLD);
}

/// The last rank ends its team only after the others have, and have made an MPI call of their own.
void ends_late() {
  for (int turn = 0; turn < 2; ++turn) {
    std::optional<Job> job(std::in_place);
    job->sum_and_wait();
    if (!last_in_world()) job.reset();
    MPI_Barrier(MPI_COMM_WORLD);
    job.reset();
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

/// Rank 0 ends its team first. The last rank does so later, and then works past the deadline.
void works_after_a_late_end() {
  {
    Job job;
    job.sum_and_wait();
    ls::detail::Access::state(job.team)->monitor().watchdog().set_timeout(2);
    if (last_in_world()) std::this_thread::sleep_for(1s);
  }
  if (last_in_world()) std::this_thread::sleep_for(3s);
}

/// The last rank is `seconds` late for the destructor that is to commit a checkpoint.
void late_for_the_commit(int seconds) {
  Job job;
  ls::Checkpoints checkpoints(job.team, "run");
  checkpoints.track_value("seconds", seconds);
  job.team.barrier();
  ls::detail::Access::state(job.team)->monitor().watchdog().set_timeout(0.5);
  checkpoints.save(1);
  if (last_in_world()) std::this_thread::sleep_for(std::chrono::seconds(seconds));
}

void late_for_destroy_in_c() {
  lockstep_team* team = nullptr;
  lockstep_team_create(MPI_COMM_WORLD, nullptr, &team);
  if (last_in_world()) MPI_Barrier(MPI_COMM_WORLD);
  const lockstep_status status = lockstep_team_destroy(&team);
  if (last_in_world()) return;
  fmt::print("timeout {}\n", status == LOCKSTEP_ERROR_TIMEOUT);
  MPI_Barrier(MPI_COMM_WORLD);
}

/// Every rank is stopped for longer than the timeout, while the others wait for the last.
void suspended() {
  Job job;
  job.team.barrier();
  ls::detail::Access::state(job.team)->monitor().watchdog().set_timeout(3);
  const std::string script =
      fmt::format("(sleep 0.1; kill -STOP {0}; sleep 4; kill -CONT {0}) &", getpid());
  if (std::system(script.c_str()) != 0) throw std::runtime_error("no shell");
  for (int nap = 0; last_in_world() && nap < 50; ++nap) std::this_thread::sleep_for(10ms);
  job.sum_and_wait();
  job.report();
}

/// On the last rank, no thread can start while `make` runs.
void without_threads(const char* what, const std::function<void()>& make) {
  pthread_attr_t usual;
  pthread_attr_t huge;
  pthread_getattr_default_np(&usual);
  pthread_attr_init(&huge);
  pthread_attr_setstacksize(&huge, std::size_t{1} << 50);
  if (last_in_world()) pthread_setattr_default_np(&huge);
  try {
    make();
  } catch (const ls::Error& error) {
    fmt::print("{}: {}\n", what, error.message());
  }
  pthread_setattr_default_np(&usual);
  pthread_attr_destroy(&usual);
}

void no_threads() {
  without_threads("team", [] { const Job job; });
  Job job;
  without_threads("replica",
                  [&] { const ls::Replica model(job.team, {ls::parameter("w", ls::f32, {4})}); });
  without_threads("checkpoints", [&] { const ls::Checkpoints checkpoints(job.team, "run"); });
  job.sum_and_wait();
}

void small_file_limit() {
  const rlimit limit{8 << 20, 8 << 20};
  setrlimit(RLIMIT_FSIZE, &limit);
  large_allocation();
}

std::set<std::filesystem::path> threads() {
  return {std::filesystem::directory_iterator("/proc/self/task"), {}};
}

/// Prints whether each of the library's threads blocks SIGUSR1 and SIGTERM.
void signal_masks() {
  const std::set<std::filesystem::path> before = threads();
  Job job;
  const ls::Replica model(job.team, {ls::parameter("w", ls::f32, {4})});
  const ls::Checkpoints checkpoints(job.team, "run");
  for (const std::filesystem::path& thread : threads()) {
    std::ifstream status(thread / "status");
    std::string word;
    while (status >> word && word != "SigBlk:") continue;
    std::uint64_t mask = 0;
    status >> std::hex >> mask;
    constexpr std::uint64_t both = (1U << (SIGUSR1 - 1)) | (1U << (SIGTERM - 1));
    if (!before.contains(thread)) fmt::print("blocks {}\n", (mask & both) == both);
  }
}

/// Only NCCL's own error or the failure board can end the others' wait before the deadline.
void gives_up_beside_blocked_ranks() {
  Job job;
  job.sum_and_wait();
  if (last_in_world()) {
    std::this_thread::sleep_for(500ms);
    job.team.fail("the mesh is tangled");
    std::this_thread::sleep_for(20s);
    return;
  }
  job.sum();
  ls::test::gpu::synchronize(nullptr);
  job.team.wait();
  job.report();
}

/// The first all-to-all of two ranks blocks inside NCCL while it connects them.
void stopped_before_a_connection() {
  Job job;
  auto& team = *ls::detail::Access::state(job.team);
  if (last_in_world()) std::raise(SIGSTOP);
  const std::array peers = {team.size() - 1};
  team.monitor().run(team.transport().connect(peers, peers));
}

void traced() {
  Job job;
  ls::detail::Tracer& tracer = ls::detail::Access::state(job.team)->tracer();
  std::thread([&] { const ls::detail::Tracer::Span span(tracer, "a \"b\"\\\né"); }).join();
  for (int turn = 0; turn < 20; ++turn) job.sum();
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string_view, void (*)()> scenarios = {
      {"healthy", healthy},
      {"different_counts", different_counts},
      {"stopped", stopped},
      {"blocked_on_stream", blocked_on_stream},
      {"late", late},
      {"never_makes_the_team", never_makes_the_team},
      {"throws_and_finalizes", throws_and_finalizes},
      {"leaves_early", leaves_early},
      {"finalizes_early", finalizes_early},
      {"outlives_mpi", outlives_mpi},
      {"other_thread", other_thread},
      {"stuck_for_good", stuck_for_good},
      {"large_allocation", large_allocation},
      {"traced", traced},
      {"returns_from_main", returns_from_main},
      {"first_returns_during_a_save", [] { returns_during_a_save(0); }},
      {"last_returns_during_a_save", [] { returns_during_a_save(2); }},
      {"exits_beside_a_static_team", exits_beside_a_static_team},
      {"ends_late", ends_late},
      {"works_after_a_late_end", works_after_a_late_end},
      {"late_for_the_commit", [] { late_for_the_commit(2); }},
      {"stalls_before_the_commit", [] { late_for_the_commit(1000); }},
      {"late_for_destroy_in_c", late_for_destroy_in_c},
      {"suspended", suspended},
      {"no_threads", no_threads},
      {"small_file_limit", small_file_limit},
      {"signal_masks", signal_masks},
      {"gives_up_beside_blocked_ranks", gives_up_beside_blocked_ranks},
      {"stopped_before_a_connection", stopped_before_a_connection},
  };
  int provided = 0;
  const std::string_view name = argc == 2 ? argv[1] : "";
  // Only then does a replica have a thread.
  const bool threaded = name == "no_threads" || name == "signal_masks";
  MPI_Init_thread(&argc, &argv, threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &provided);
  try {
    scenarios.at(name)();
  } catch (const ls::Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    std::this_thread::sleep_for(300ms);  // The launcher kills the other ranks at the first exit.
    return EXIT_FAILURE;
  }
  if (early_status != 0) return early_status;
  if (ls::detail::mpi_is_running()) MPI_Finalize();
  return EXIT_SUCCESS;
}
