#include "transport/transport.hpp"

#include <cstring>

#include "base/error.hpp"

namespace lockstep::detail::inline transport {
namespace {

class LoneTransport final : public Transport {
 public:
  using Transport::Transport;

  [[nodiscard]] TransportKind kind() const override { return TransportKind::none; }
  [[nodiscard]] bool queues() const override { return true; }
  Task allreduce(Ranges /*ranges*/, DType /*type*/, Op /*op*/, Stream /*stream*/) override {
    return {};
  }
  Task broadcast(Ranges /*ranges*/, Stream /*stream*/) override { return {}; }
  Task reduce_scatter(Ranges /*parts*/, DType /*type*/, Op /*op*/, Stream /*stream*/) override {
    return {};
  }
  Task alltoall(Ranges /*sends*/, Ranges /*receives*/, Stream /*stream*/) override { return {}; }
};

/// The parts of `owners` ranks, counted round from `first`, as messages to or from `peer`. Parts
/// that follow each other share a message.
std::vector<Range> messages_for(Ranges parts, int first, int owners, int ranks, int peer) {
  std::vector<Range> messages;
  bool took_previous = false;
  for (const Range& part : parts) {
    const bool takes = (part.rank - first + ranks) % ranks < owners;
    if (takes && !(took_previous && part.follows)) messages.push_back({part.data, 0, peer});
    if (takes)
      messages.back().bytes = advance(part.data, part.bytes) - advance(messages.back().data, 0);
    took_previous = takes;
  }
  return messages;
}

}  // namespace

Task Transport::sum_and_finish(Ranges /*ranges*/, DType /*type*/, const Finish& /*finish*/) {
  fail(ErrorCode::internal, "this transport does not add on the host");
}

Task doubling_allgather(Transport& transport, Ranges parts, int rank, int ranks) {
  for (int held = 1; held < ranks; held *= 2) {
    const int owners = std::min(held, ranks - held);
    const int from = (rank + held) % ranks;
    const int to = (rank - held + ranks) % ranks;
    const std::vector<Range> sends = messages_for(parts, rank, owners, ranks, to);
    const std::vector<Range> receives = messages_for(parts, from, owners, ranks, from);
    co_await transport.alltoall(sends, receives, nullptr);
  }
}

Task ring_allgather(Transport& transport, Ranges parts, int rank, int ranks) {
  const int next = (rank + 1) % ranks;
  const int previous = (rank - 1 + ranks) % ranks;
  for (int round = 0; round + 1 < ranks; ++round) {
    const int sent = (rank - round + ranks) % ranks;
    const int received = (previous - round + ranks) % ranks;
    const std::vector<Range> sends = messages_for(parts, sent, 1, ranks, next);
    const std::vector<Range> receives = messages_for(parts, received, 1, ranks, previous);
    co_await transport.alltoall(sends, receives, nullptr);
  }
}

std::unique_ptr<Transport> make_lone_transport(Device& device) {
  return std::make_unique<LoneTransport>(device);
}

bool Batches::next() {
  parts_.clear();
  bytes_ = 0;
  while (!rest_.empty() && bytes_ < capacity_) {
    const Range& range = rest_.front();
    const std::int64_t bytes = std::min(range.bytes - taken_, capacity_ - bytes_);
    if (bytes > 0) parts_.push_back({{advance(range.data, taken_), bytes, range.rank}, bytes_});
    bytes_ += bytes;
    taken_ += bytes;
    if (taken_ == range.bytes) {
      rest_ = rest_.subspan(1);
      taken_ = 0;
    }
  }
  return bytes_ > 0;
}

void Batches::pack(std::byte* buffer, std::int64_t begin, std::int64_t end) const {
  for_each(begin, end, [&](const std::byte* data, std::int64_t offset, std::int64_t bytes) {
    std::memcpy(buffer + offset, data, bytes);
  });
}

void Batches::unpack(const std::byte* buffer, std::int64_t begin, std::int64_t end) const {
  for_each(begin, end, [&](std::byte* data, std::int64_t offset, std::int64_t bytes) {
    std::memcpy(data, buffer + offset, bytes);
  });
}

std::vector<Range> even_slices(Range whole, DType type, int ranks) {
  constexpr std::int64_t cache_line = 64;
  const std::int64_t share =
      round_up(divide_up(whole.bytes / size_of(type), ranks) * size_of(type), cache_line);
  std::vector<Range> slices;
  for (std::int64_t done = 0; done < whole.bytes; done += share) {
    slices.push_back({advance(whole.data, done), std::min(share, whole.bytes - done),
                      static_cast<int>(slices.size()), whole.shared, true});
  }
  return slices;
}

std::vector<Range> ranges_of(Ranges ranges, int peer) {
  std::vector<Range> result;
  std::ranges::copy_if(ranges, std::back_inserter(result),
                       [peer](const Range& range) { return range.rank == peer; });
  return result;
}

}  // namespace lockstep::detail::inline transport
