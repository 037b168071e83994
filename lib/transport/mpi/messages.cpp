#include "transport/mpi/messages.hpp"

#include <algorithm>
#include <thread>

#include "base/clock.hpp"
#include "base/shape.hpp"

namespace lockstep::detail::inline transport {
namespace {
constexpr int tag = 1;
}

Messages::~Messages() {
  if (!requests_.empty() && mpi_is_running()) cancel();
}

void Messages::send(const void* data, std::int64_t bytes, int to) {
  for (std::int64_t at = 0; at < bytes; at += piece_bytes_) {
    check_mpi(MPI_Isend(advance(data, at), static_cast<int>(std::min(piece_bytes_, bytes - at)),
                        MPI_BYTE, to, tag, comm_.get(), &requests_.emplace_back(MPI_REQUEST_NULL)),
              "MPI_Isend");
  }
}

void Messages::receive(void* data, std::int64_t bytes, int from) {
  for (std::int64_t at = 0; at < bytes; at += piece_bytes_) {
    check_mpi(
        MPI_Irecv(advance(data, at), static_cast<int>(std::min(piece_bytes_, bytes - at)), MPI_BYTE,
                  from, tag, comm_.get(), &requests_.emplace_back(MPI_REQUEST_NULL)),
        "MPI_Irecv");
  }
}

bool Messages::done() {
  for (; finished_ < requests_.size(); ++finished_) {
    int finished = 0;
    check_mpi(MPI_Test(&requests_[finished_], &finished, MPI_STATUS_IGNORE), "MPI_Test");
    if (finished == 0) return false;
  }
  requests_.clear();
  finished_ = 0;
  return true;
}

// A transfer that has begun cannot be cancelled. It gets a moment to end before its memory goes.
void Messages::cancel() {
  comm_.abandon();
  for (MPI_Request& request : requests_) {
    if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
  }
  const double end = now() + 0.2;
  for (MPI_Request& request : requests_) {
    int finished = 0;
    while (MPI_Test(&request, &finished, MPI_STATUS_IGNORE) == MPI_SUCCESS && finished == 0 &&
           now() < end) {
      std::this_thread::yield();
    }
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
  }
}

}  // namespace lockstep::detail::inline transport
