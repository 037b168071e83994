#pragma once

#include "transport/mpi/comm.hpp"

namespace lockstep::detail::inline transport {

/// Point-to-point transfers in flight, straight from and to the caller's memory. Those between two
/// ranks pair up in order. Any that are unfinished at the end are cancelled.
class Messages {
 public:
  Messages(const Comm& comm, std::int64_t piece_bytes) : comm_(comm), piece_bytes_(piece_bytes) {}
  ~Messages();
  Messages(const Messages&) = delete;
  Messages& operator=(const Messages&) = delete;

  void send(const void* data, std::int64_t bytes, int to);
  void receive(void* data, std::int64_t bytes, int from);

  /// Never blocks.
  bool done();
  auto operator co_await() {
    return until([this] { return done(); });
  }

 private:
  void cancel();

  const Comm& comm_;
  std::int64_t piece_bytes_;
  std::vector<MPI_Request> requests_;
  std::size_t finished_ = 0;
};

}  // namespace lockstep::detail::inline transport
