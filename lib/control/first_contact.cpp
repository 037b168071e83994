#include "control/first_contact.hpp"

#include <functional>
#include <thread>

#include "base/error.hpp"

namespace lockstep::detail {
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

void wait_for_others(MPI_Comm comm, double timeout, const std::function<bool()>& done) {
  const double start = running_time();
  const auto report = [&] {
    int rank = 0;
    MPI_Comm_rank(comm, &rank);
    return fmt::format(
        "rank {} has waited {:.3g} s for the other ranks to make the team. Every "
        "rank of the communicator, and of its parent if one is given, must make one.",
        rank, running_time() - start);
  };
  for (bool warned = false; !done(); std::this_thread::yield()) {
    const double waited = running_time() - start;
    if (waited > timeout) throw Error(ErrorCode::timeout, report());
    if (waited > timeout / 4 && !std::exchange(warned, true)) warn(report());
  }
}

}  // namespace

Comm adopt_comm(MPI_Comm comm, double timeout) {
  require_usable(comm);
  // MPI may write the result at any time, so after a timeout it is never freed.
  auto* const copy = new MPI_Comm(MPI_COMM_NULL);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(comm, copy, &request), "MPI_Comm_idup");
  wait_for_others(comm, timeout, [&] {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    return done != 0;
  });
  return Comm(*std::unique_ptr<MPI_Comm>(copy));
}

std::vector<std::string> gather_hosts(const Comm& comm, double timeout) {
  std::string name(MPI_MAX_PROCESSOR_NAME, '\0');
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "MPI_Get_processor_name");
  Pending names = comm.allgather(name);
  wait_for_others(comm.get(), timeout, [&] { return names.done(); });
  std::vector<std::string> hosts(comm.size());
  for (std::size_t rank = 0; rank < hosts.size(); ++rank)
    hosts[rank] = &names.bytes()[rank * name.size()];
  return hosts;
}

}  // namespace lockstep::detail
