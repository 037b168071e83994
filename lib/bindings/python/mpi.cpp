#include <cstdlib>

#include "base/access.hpp"
#include "bindings/c/handles.hpp"
#include "bindings/python/glue.h"
#include "team/team_state.hpp"
#include "transport/mpi/abort_job.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

namespace {

detail::TeamState& team_state_of(const lockstep_team* team) {
  return *detail::Access::state(*open(team).team);
}

/// Passes on the failure of another function of the C API.
void relay(lockstep_status status) {
  if (status == LOCKSTEP_OK) return;
  std::string_view message = lockstep_last_message();
  constexpr std::string_view prefix = "lockstep: ";
  if (message.starts_with(prefix)) message.remove_prefix(prefix.size());
  throw Error(ErrorCode{status}, std::string(message));
}

}  // namespace

lockstep_status lockstep_python_start_mpi(bool* started) {
  return call(__func__, [&] {
    int running = 0, provided = 0;
    MPI_Initialized(&running);
    // Autograd makes gradients ready on threads of its own.
    if (running == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
    *started = running == 0;
  });
}

lockstep_status lockstep_python_finalize_mpi(void) {
  return call(__func__, [] {
    if (detail::mpi_is_running()) MPI_Finalize();
  });
}

lockstep_status lockstep_python_abort_job(int status) {
  return call(__func__, [&] {
    int ranks = 1;
    if (detail::mpi_is_running()) MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks > 1) detail::abort_job(MPI_COMM_WORLD, status);
  });
}

lockstep_status lockstep_python_team_create(const int* comm, const int* parent,
                                            lockstep_device device, int gpu,
                                            lockstep_transport transport, bool abort_when_stuck,
                                            double timeout, const char* trace,
                                            lockstep_team** team) {
  const auto convert = [](const int* handle, MPI_Comm otherwise) {
    return handle != nullptr && detail::mpi_is_running() ? MPI_Comm_f2c(*handle) : otherwise;
  };
  const lockstep_team_options options = {
      sizeof options,   device,  gpu,   transport,
      abort_when_stuck, timeout, trace, convert(parent, MPI_COMM_NULL)};
  return lockstep_team_create(convert(comm, MPI_COMM_WORLD), &options, team);
}

lockstep_status lockstep_python_subteam_create(lockstep_team* team, const int* ranks, int count,
                                               lockstep_team** subteam) {
  return call(__func__, [&] {
    detail::TeamState& parent = team_state_of(team);
    parent.monitor().check_collective();
    const detail::Comm& whole = parent.monitor().comm();
    MPI_Group everyone = MPI_GROUP_NULL, members = MPI_GROUP_NULL;
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_group(whole.get(), &everyone);
    MPI_Group_incl(everyone, count, ranks, &members);
    {
      const detail::BlockingCalls::Scope scope(*whole.blocking_calls(), "making a sub-group");
      MPI_Comm_create_group(whole.get(), members, 0, &comm);
    }
    MPI_Group_free(&members);
    MPI_Group_free(&everyone);
    detail::require(comm != MPI_COMM_NULL, "this rank is not in the sub-group");

    lockstep_team_options options = lockstep_team_defaults();
    options.device = static_cast<int>(team->team->device());
    options.gpu = team->team->gpu();
    options.timeout = parent.monitor().watchdog().timeout();
    const lockstep_status status = lockstep_team_create(comm, &options, subteam);
    MPI_Comm_free(&comm);
    relay(status);
  });
}

lockstep_status lockstep_python_team_close(lockstep_team* team) {
  return call(__func__, [&] {
    detail::take_teardown_error();  // An earlier error on this thread is not this team's.
    team_state_of(team).close_now();
    if (const std::optional<Error> error = detail::take_teardown_error()) throw Error(*error);
  });
}

bool lockstep_python_team_usable(const lockstep_team* team) {
  return get(__func__, [&] {
    const detail::Monitor& monitor = team_state_of(team).monitor();
    return !monitor.failed() && !monitor.closed();
  });
}
