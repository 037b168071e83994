// lockstep-train: the life of the process, around the loop in training.cpp.
#include <fmt/core.h>

#include <lockstep/error.hpp>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include "training.hpp"

namespace train {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

std::atomic<bool> signalled = false;

ExitStatus run_job(const Options& options, Clock::time_point start) {
  ls::Team team(MPI_COMM_WORLD, {.device = options.device,
                                 .timeout = options.timeout,
                                 .trace = options.trace.empty() ? nullptr : options.trace.c_str()});
  const double elapsed = std::chrono::duration<double>(Clock::now() - start).count();
  const double time_left = std::max(options.time_limit - elapsed, 1e-3);
  ls::Stop stop(team, {.time_limit = options.time_limit > 0 ? time_left : 0});
  if (signalled) std::raise(SIGUSR1);
  try {
    return run_training(team, stop, options);
  } catch (const std::exception& error) {
    const auto* ours = dynamic_cast<const ls::Error*>(&error);
    team.fail(ours != nullptr ? ours->message() : error.what());
    throw;
  }
}

/// Prints a failure once for the whole job, on the lowest rank that did not merely hear of it from
/// another. If some rank does not come to agree on that, it ends the job by force.
void report(const std::exception& error, int rank) {
  const auto* ours = dynamic_cast<const ls::Error*>(&error);
  const bool hearsay = ours != nullptr && ours->code() == ls::ErrorCode::peer_failed;
  const std::int64_t claim = rank + (hearsay ? std::int64_t{1} << 32 : 0);
  std::int64_t best = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(&claim, &best, 1, MPI_INT64_T, MPI_MIN, MPI_COMM_WORLD, &request);

  // Rank 0 gives up first, which usually spares the log the other ranks' copies.
  const Clock::time_point deadline = Clock::now() + (rank == 0 ? 2s : 4s);
  int agreed = 0;
  while (agreed == 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
    MPI_Test(&request, &agreed, MPI_STATUS_IGNORE);
  }
  if (agreed == 0 || best == claim) {
    fmt::print(stderr, "{}{}\n", ours != nullptr ? "" : "lockstep-train: ", error.what());
  }
  if (agreed == 0) MPI_Abort(MPI_COMM_WORLD, static_cast<int>(ExitStatus::error));
}

ExitStatus run_command(int argc, char** argv, Clock::time_point start) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  try {
    const auto parsed = parse_command_line(argc, argv, rank == 0);
    if (const auto* status = std::get_if<ExitStatus>(&parsed)) return *status;
    return run_job(std::get<Options>(parsed), start);
  } catch (const std::bad_alloc&) {
    report(std::runtime_error("out of memory: lower --grain or --hidden"), rank);
  } catch (const std::exception& error) {
    report(error, rank);
  }
  return ExitStatus::error;
}

}  // namespace
}  // namespace train

int main(int argc, char** argv) {
  const auto start = train::Clock::now();
  // By default the stop signal kills, and it may come before `Stop` exists or after it has gone.
  std::signal(SIGUSR1, [](int) { train::signalled = true; });
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  const train::ExitStatus status = train::run_command(argc, argv, start);
  MPI_Finalize();
  return static_cast<int>(status);
}
