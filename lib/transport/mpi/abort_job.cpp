#include "transport/mpi/abort_job.hpp"

#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "base/clock.hpp"

namespace lockstep::detail::inline transport {
namespace {

bool is_pipe_with_unread_bytes(int descriptor) {
  struct stat file{};
  int unread = 0;
  return fstat(descriptor, &file) == 0 && S_ISFIFO(file.st_mode) &&
         ioctl(descriptor, FIONREAD, &unread) == 0 && unread > 0;
}

}  // namespace

void abort_job(MPI_Comm comm, int status) {
  const double deadline = now() + 2;
  for (const int descriptor : {STDERR_FILENO, STDOUT_FILENO}) {
    while (is_pipe_with_unread_bytes(descriptor) && now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  MPI_Abort(comm, status);
}

}  // namespace lockstep::detail::inline transport
