#include "transport/mpi/comm.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <tuple>

#include "base/error.hpp"

namespace lockstep::detail::inline transport {
namespace {

int mpi_count(std::size_t count) {
  if (count > std::numeric_limits<int>::max()) {
    fail(ErrorCode::limit, "a control message of {} bytes is past MPI's limit of 2 GiB", count);
  }
  return static_cast<int>(count);
}

}  // namespace

void check_mpi(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorCode::transport, "{} failed: {}", call, text.data());
}

bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

Pending::Pending(std::string_view contents)
    : buffer_(std::make_unique<std::vector<char>>(contents.begin(), contents.end())) {}

Pending::Pending(Pending&& other) noexcept { *this = std::move(other); }

Pending& Pending::operator=(Pending&& other) noexcept {
  std::swap(request_, other.request_);
  std::swap(buffer_, other.buffer_);
  return *this;
}

Pending::~Pending() {
  if (request_ != MPI_REQUEST_NULL) std::ignore = buffer_.release();
}

bool Pending::done() {
  int finished = 1;
  if (request_ != MPI_REQUEST_NULL) {
    check_mpi(MPI_Test(&request_, &finished, MPI_STATUS_IGNORE), "MPI_Test");
  }
  return finished != 0;
}

Comm::Comm(MPI_Comm owned) : comm_(owned), family_(std::make_shared<Family>()) {
  check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  MPI_Comm_rank(comm_, &rank_);
  MPI_Comm_size(comm_, &size_);
}

Comm::Comm(Comm&& other) noexcept { *this = std::move(other); }

Comm& Comm::operator=(Comm&& other) noexcept {
  std::swap(comm_, other.comm_);
  std::swap(rank_, other.rank_);
  std::swap(size_, other.size_);
  std::swap(family_, other.family_);
  return *this;
}

Comm::~Comm() {
  if (comm_ != MPI_COMM_NULL && !abandoned() && std::uncaught_exceptions() == 0 &&
      mpi_is_running()) {
    const BlockingCalls::Scope scope(family_->blocking_calls, "MPI_Comm_free");
    MPI_Comm_free(&comm_);
  }
}

Comm Comm::derive(MPI_Comm owned) const {
  Comm derived(owned);
  derived.family_ = family_;
  return derived;
}

Comm Comm::duplicate() const {
  MPI_Comm result = MPI_COMM_NULL;
  const BlockingCalls::Scope scope(family_->blocking_calls, "MPI_Comm_dup");
  check_mpi(MPI_Comm_dup(comm_, &result), "MPI_Comm_dup");
  return derive(result);
}

Comm Comm::split(int colour) const {
  MPI_Comm result = MPI_COMM_NULL;
  const BlockingCalls::Scope scope(family_->blocking_calls, "MPI_Comm_split");
  check_mpi(MPI_Comm_split(comm_, colour, rank_, &result), "MPI_Comm_split");
  return derive(result);
}

Comm Comm::split_by_node() const {
  MPI_Comm result = MPI_COMM_NULL;
  const BlockingCalls::Scope scope(family_->blocking_calls, "MPI_Comm_split_type");
  check_mpi(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &result),
            "MPI_Comm_split_type");
  return derive(result);
}

Pending Comm::allreduce(std::span<const std::int64_t> values, MPI_Op op) const {
  Pending pending(bytes_of(values));
  void* const data = pending.buffer_->data();
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, data, mpi_count(values.size()), MPI_INT64_T, op, comm_,
                           &pending.request_),
            "MPI_Iallreduce");
  return pending;
}

Task Comm::agree_on(std::int64_t& value, MPI_Op op) const {
  Pending pending = allreduce({&value, 1}, op);
  co_await pending;
  value = pending.values<std::int64_t>().front();
}

Pending Comm::reduce(std::span<const std::int64_t> values, MPI_Op op, int root) const {
  Pending pending(bytes_of(values));
  void* const data = pending.buffer_->data();
  check_mpi(MPI_Ireduce(rank_ == root ? MPI_IN_PLACE : data, rank_ == root ? data : nullptr,
                        mpi_count(values.size()), MPI_INT64_T, op, root, comm_, &pending.request_),
            "MPI_Ireduce");
  return pending;
}

Pending Comm::allgather(std::string_view mine) const {
  Pending pending("");
  pending.buffer_->resize(mine.size() * size_);
  std::ranges::copy(mine, pending.buffer_->data() + (mine.size() * rank_));
  check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, pending.buffer_->data(),
                           mpi_count(mine.size()), MPI_BYTE, comm_, &pending.request_),
            "MPI_Iallgather");
  return pending;
}

Pending Comm::broadcast(std::string_view bytes, int root) const {
  Pending pending(bytes);
  check_mpi(MPI_Ibcast(pending.buffer_->data(), mpi_count(bytes.size()), MPI_BYTE, root, comm_,
                       &pending.request_),
            "MPI_Ibcast");
  return pending;
}

Pending Comm::send(std::string_view bytes, int to, int tag) const {
  Pending pending(bytes);
  check_mpi(MPI_Isend(pending.buffer_->data(), mpi_count(bytes.size()), MPI_BYTE, to, tag, comm_,
                      &pending.request_),
            "MPI_Isend");
  return pending;
}

Pending Comm::receive(std::int64_t bytes, int from, int tag) const {
  Pending pending("");
  pending.buffer_->resize(bytes);
  check_mpi(MPI_Irecv(pending.buffer_->data(), mpi_count(bytes), MPI_BYTE, from, tag, comm_,
                      &pending.request_),
            "MPI_Irecv");
  return pending;
}

std::optional<MPI_Status> Comm::probe(int tag) const {
  int found = 0;
  MPI_Status status;
  check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag, comm_, &found, &status), "MPI_Iprobe");
  return found != 0 ? std::optional(status) : std::nullopt;
}

}  // namespace lockstep::detail::inline transport
