#include "control/first_contact.hpp"

#include <functional>
#include <thread>

#include "base/error.hpp"
#include "transport/mpi/abort_job.hpp"
#include "transport/mpi/finalize_hook.hpp"

namespace lockstep::detail::inline control {
namespace {

void require_usable(MPI_Comm comm) {
  if (!mpi_is_running()) {
    fail(ErrorCode::invalid_state, "a team can be made only between MPI_Init and MPI_Finalize");
  }
  int level = 0;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  if (is_main == 0 && level < MPI_THREAD_SERIALIZED) {
    fail(ErrorCode::invalid_state,
         "a team was made on a thread that may not call MPI. Make it on the main thread, or ask "
         "MPI_Init_thread for MPI_THREAD_MULTIPLE.");
  }
  require(comm != MPI_COMM_NULL, "a team cannot be made from MPI_COMM_NULL");
  int is_inter = 0;
  MPI_Comm_test_inter(comm, &is_inter);
  require(is_inter == 0, "a team cannot be made from an intercommunicator. Merge it first.");
}

/// Polls `done`, and returns false if `seconds` pass first.
bool done_within(double seconds, const std::function<bool()>& done) {
  for (const double end = running_time() + seconds; !done(); std::this_thread::yield()) {
    if (running_time() > end) return false;
  }
  return true;
}

/// `done` must own what it polls. After a timeout, `MPI_Finalize` polls it again, and ends the job
/// if the missing rank has still not come, since MPI would then wait for that rank for ever.
void wait_for_others(MPI_Comm comm, const Settings& settings, const std::function<bool()>& done) {
  const double start = running_time();
  const auto report = [&] {
    int rank = 0;
    MPI_Comm_rank(comm, &rank);
    return fmt::format(
        "rank {} has waited {:.3g} s for the other ranks to make the team. Every "
        "rank of the communicator, and of its parent if one is given, must make one.",
        rank, running_time() - start);
  };
  if (done_within(settings.timeout / 4, done)) return;
  warn(report());
  if (done_within(settings.timeout * 3 / 4, done)) return;
  if (settings.abort) {
    FinalizeHook({}).bequeath([done, seconds = settings.grace] {
      if (done_within(seconds, done)) return;
      warn("a rank never made the team, so the job ends here. LOCKSTEP_ABORT=off prevents this.");
      abort_job(MPI_COMM_WORLD, 1);
    });
  }
  throw Error(ErrorCode::timeout, report());
}

}  // namespace

Comm adopt_comm(MPI_Comm comm, const Settings& settings) {
  require_usable(comm);
  // MPI may write the result at any time, so after a timeout it is never freed.
  auto* const copy = new MPI_Comm(MPI_COMM_NULL);
  const auto request = std::make_shared<MPI_Request>(MPI_REQUEST_NULL);
  check_mpi(MPI_Comm_idup(comm, copy, request.get()), "MPI_Comm_idup");
  wait_for_others(comm, settings, [request] {
    int done = 0;
    check_mpi(MPI_Test(request.get(), &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0;
  });
  return Comm(*std::unique_ptr<MPI_Comm>(copy));
}

std::vector<std::string> gather_hosts(const Comm& comm, const Settings& settings) {
  std::string name(MPI_MAX_PROCESSOR_NAME, '\0');
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "MPI_Get_processor_name");
  const auto names = std::make_shared<Pending>(comm.allgather(name));
  wait_for_others(comm.get(), settings, [names] { return names->done(); });
  std::vector<std::string> hosts(comm.size());
  for (std::size_t rank = 0; rank < hosts.size(); ++rank)
    hosts[rank] = &names->bytes()[rank * name.size()];
  return hosts;
}

}  // namespace lockstep::detail::inline control
