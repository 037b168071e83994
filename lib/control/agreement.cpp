#include "control/agreement.hpp"

#include <bit>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"

namespace lockstep::detail::inline control {

void Agreement::agree(const std::function<void()>& action) {
  std::optional<Error> error;
  try {
    action();
  } catch (...) {
    error = current_error();
  }
  monitor_.check();
  const std::array<std::int64_t, 2> mine = {error ? rank() : size(), error ? 1 : 0};
  const auto least = monitor_.wait(monitor_.comm().allreduce(mine, MPI_MIN)).values<std::int64_t>();
  const int first = static_cast<int>(least[0]);
  if (first == size()) return;

  std::string report;
  if (first == rank()) {
    const bool all_failed = least[1] == 1;
    report = encode_error(
        all_failed ? *error : Error(error->code(), monitor_.who() + ": " + error->message()));
  }
  throw decode_error(broadcast(report, first));
}

void Agreement::require_same(std::string_view what, std::string_view value,
                             std::string_view remedy) {
  if (first_difference(std::array{hash_text(value)}) < 0) return;
  fail(ErrorCode::mismatch, "ranks disagree on {}: {}. {}", what,
       describe_by_rank(allgather(value), hosts()), remedy);
}

std::int64_t Agreement::first_difference(std::span<const std::uint64_t> values) {
  // The maxima of a value and of its complement are complements only if all ranks have that value.
  std::vector<std::int64_t> pairs;
  pairs.reserve(2 * values.size());
  for (const std::uint64_t value : values) {
    pairs.push_back(std::bit_cast<std::int64_t>(value));
    pairs.push_back(~pairs.back());
  }
  pairs = monitor_.wait(monitor_.comm().allreduce(pairs, MPI_MAX)).values<std::int64_t>();
  for (std::int64_t index = 0; index < std::ssize(values); ++index) {
    if (pairs[2 * index] != ~pairs[(2 * index) + 1]) return index;
  }
  return -1;
}

std::int64_t Agreement::allreduce(std::int64_t value, MPI_Op op) {
  monitor_.run(monitor_.comm().agree_on(value, op));
  return value;
}

std::string Agreement::broadcast(std::string_view bytes, int root) {
  std::string buffer(rank() == root ? bytes : std::string_view());
  buffer.resize(allreduce(std::ssize(buffer), MPI_MAX));
  return std::string(monitor_.wait(monitor_.comm().broadcast(buffer, root)).bytes());
}

std::vector<std::string> Agreement::allgather(std::string_view mine, const Comm* among) {
  const Comm& comm = among != nullptr ? *among : monitor_.comm();
  const std::int64_t length = std::ssize(mine);
  const auto lengths =
      monitor_.wait(comm.allgather(bytes_of<std::int64_t>({&length, 1}))).values<std::int64_t>();
  std::string padded(mine);
  padded.resize(std::ranges::max(lengths));
  const Pending all = monitor_.wait(comm.allgather(padded));
  std::vector<std::string> result(comm.size());
  for (std::size_t rank = 0; rank < result.size(); ++rank) {
    result[rank] = all.bytes().substr(rank * padded.size(), lengths[rank]);
  }
  return result;
}

}  // namespace lockstep::detail::inline control
