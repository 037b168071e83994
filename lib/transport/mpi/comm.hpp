// Communicators, and the small nonblocking collectives with which ranks agree on things.
#pragma once

#include <mpi.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/blocking_calls.hpp"
#include "base/task.hpp"

namespace lockstep::detail::inline transport {

/// Throws unless `status` is MPI_SUCCESS.
void check_mpi(int status, std::string_view call);

/// Between `MPI_Init` and the end of `MPI_Finalize`.
bool mpi_is_running();

/// A nonblocking operation with its buffer. One that is dropped unfinished leaks the buffer, since
/// MPI cannot cancel a collective and may yet write there.
class Pending {
 public:
  Pending() = default;
  Pending(Pending&& other) noexcept;
  Pending& operator=(Pending&& other) noexcept;
  ~Pending();

  /// Never blocks. True for an object that holds no operation.
  bool done();
  auto operator co_await() {
    return until([this] { return done(); });
  }

  /// The result, once it is done.
  [[nodiscard]] std::string_view bytes() const { return {buffer_->data(), buffer_->size()}; }
  template <class T>
  [[nodiscard]] std::vector<T> values() const {
    std::vector<T> result(buffer_->size() / sizeof(T));
    if (!result.empty()) std::memcpy(result.data(), buffer_->data(), buffer_->size());
    return result;
  }

 private:
  friend class Comm;
  explicit Pending(std::string_view contents);

  MPI_Request request_ = MPI_REQUEST_NULL;
  std::unique_ptr<std::vector<char>> buffer_;
};

template <class T>
std::string_view bytes_of(std::span<const T> values) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {static_cast<const char*>(static_cast<const void*>(values.data())), values.size_bytes()};
}

/// A communicator of the library's own, on which MPI returns errors instead of aborting.
class Comm {
 public:
  Comm() = default;
  /// Takes ownership.
  explicit Comm(MPI_Comm owned);
  Comm(Comm&& other) noexcept;
  Comm& operator=(Comm&& other) noexcept;
  ~Comm();

  [[nodiscard]] MPI_Comm get() const { return comm_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  // These three block, so call them only where every rank is known to have come. If one outlasts
  // the deadline all the same, only the watchdog can end it, by ending the process.
  [[nodiscard]] Comm duplicate() const;
  [[nodiscard]] Comm split(int colour) const;
  [[nodiscard]] Comm split_by_node() const;

  /// Keeps this communicator, and all derived from the same one, from ever being freed. After a
  /// failure, messages are still under way, and a communicator that reused the ID would get them.
  void abandon() const { family_->abandoned = true; }
  [[nodiscard]] bool abandoned() const { return family_->abandoned; }
  /// Shared by all communicators derived from the same one.
  [[nodiscard]] std::shared_ptr<BlockingCalls> blocking_calls() const {
    return {family_, &family_->blocking_calls};
  }

  [[nodiscard]] Pending allreduce(std::span<const std::int64_t> values, MPI_Op op) const;
  /// The same for one value, in place.
  Task agree_on(std::int64_t& value, MPI_Op op) const;
  /// Only the root gets the result.
  [[nodiscard]] Pending reduce(std::span<const std::int64_t> values, MPI_Op op, int root) const;
  /// Every rank passes as many bytes, here and in `broadcast`.
  [[nodiscard]] Pending allgather(std::string_view mine) const;
  [[nodiscard]] Pending broadcast(std::string_view bytes, int root) const;
  [[nodiscard]] Pending send(std::string_view bytes, int to, int tag) const;
  [[nodiscard]] Pending receive(std::int64_t bytes, int from, int tag) const;
  /// The first message that has come from any rank and has not been received, if there is one.
  [[nodiscard]] std::optional<MPI_Status> probe(int tag = MPI_ANY_TAG) const;

 private:
  struct Family {
    std::atomic<bool> abandoned = false;
    BlockingCalls blocking_calls;
  };

  [[nodiscard]] Comm derive(MPI_Comm owned) const;

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  std::shared_ptr<Family> family_;
};

}  // namespace lockstep::detail::inline transport
