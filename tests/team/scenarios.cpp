// Usage: scenarios NAME. Programs that go wrong as users' do, mostly on the last rank.
#include <fmt/core.h>

#include <csignal>
#include <map>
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

/// A team that has an array of ones to sum on its device.
struct Job {
  ls::Team team{MPI_COMM_WORLD};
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
  const Job job;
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
  ls::detail::Access::state(job.team)->monitor().watchdog().guard(
      "the blocking call", [] { std::this_thread::sleep_for(3s); });
  job.report();
}

void large_allocation() {
  Job job;
  const auto allocation = ls::detail::Access::state(job.team)->allocate(64 << 20, "gradients");
  std::memset(allocation.memory.get(), 1, 64 << 20);
  fmt::print("shared {}\n", allocation.shared);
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
  };
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  try {
    scenarios.at(argc == 2 ? argv[1] : "")();
  } catch (const ls::Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    std::this_thread::sleep_for(300ms);  // The launcher kills the other ranks at the first exit.
    return EXIT_FAILURE;
  }
  if (ls::detail::mpi_is_running()) MPI_Finalize();
  return EXIT_SUCCESS;
}
