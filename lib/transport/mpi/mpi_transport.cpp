#include "transport/mpi/mpi_transport.hpp"

#include <array>
#include <bit>
#include <map>
#include <tuple>

#include "base/settings.hpp"
#include "device/host/combine.hpp"
#include "transport/mpi/messages.hpp"

namespace lockstep::detail::inline transport {
namespace {

using Bytes = std::span<std::byte>;

/// Below this, copying a range into a shared message costs less than a message of its own.
constexpr std::int64_t packing_limit = 64 * kib;
/// Below this, latency rules, and partners swap everything rather than halves.
constexpr std::int64_t halving_limit = 16 * kib;
/// From this many bytes a rank, the latency of a ring counts for less than the traffic that it
/// saves.
constexpr std::int64_t ring_limit = 64 * kib;
/// A sum is finished in tiles that are still in the first-level cache.
constexpr std::int64_t tile_bytes = 16 * kib;
constexpr std::int64_t max_buffer_bytes = 4 * mib;

class MpiTransport final : public Transport {
 public:
  MpiTransport(Device& device, Comm comm, std::int64_t piece_bytes)
      : Transport(device),
        comm_(std::move(comm)),
        piece_(std::min(piece_bytes, max_buffer_bytes)),
        buffers_(allocate_buffers(device.tracker(), 3 * piece_)) {}
  // A message that could not be cancelled may yet arrive.
  ~MpiTransport() override {
    if (comm_.abandoned()) std::ignore = buffers_.release();
  }

  [[nodiscard]] TransportKind kind() const override { return TransportKind::mpi; }

  Task allreduce(Ranges ranges, DType type, Op op, Stream /*stream*/) override {
    co_await in_messages(ranges, true, true, [&](Bytes data, const Batches* /*packed*/) {
      return reduce_to_all(data, {type, op});
    });
  }

  Task sum_and_finish(Ranges ranges, DType type, const Finish& finish) override {
    const Batches* batch = nullptr;
    const Finish finish_packed = [&](std::byte* data, std::int64_t bytes) {
      const std::int64_t begin = data - package();
      batch->unpack(package(), begin, begin + bytes);
      batch->for_each(begin, begin + bytes,
                      [&](std::byte* home, auto /*offset*/, auto length) { finish(home, length); });
      batch->pack(package(), begin, begin + bytes);
    };
    co_await in_messages(ranges, true, true, [&](Bytes data, const Batches* packed) {
      batch = packed;
      return reduce_to_all(data, {type, Op::sum, packed != nullptr ? &finish_packed : &finish});
    });
  }

  Task broadcast(Ranges ranges, Stream /*stream*/) override {
    std::map<int, std::vector<Range>> by_root;
    for (const Range& range : ranges) by_root[range.rank].push_back(range);
    for (const auto& entry : by_root) {
      const int root = entry.first;
      co_await in_messages(
          entry.second, root == comm_.rank(), root != comm_.rank(),
          [&](Bytes data, const Batches* /*packed*/) { return spread(data, root); });
    }
  }

  Task alltoall(Ranges sends, Ranges receives, Stream /*stream*/) override {
    Messages messages(comm_, piece_);
    for (const Range& range : receives) messages.receive(range.data, range.bytes, range.rank);
    for (const Range& range : sends) messages.send(range.data, range.bytes, range.rank);
    co_await messages;
  }

  // In round `shift` a rank sends that far to its right, and adds what comes from its left.
  Task reduce_scatter(Ranges parts, DType type, Op op, Stream /*stream*/) override {
    const int size = comm_.size();
    const std::vector<Range> own = ranges_of(parts, comm_.rank());
    for (int shift = 1; shift < size; ++shift) {
      const int from = (comm_.rank() - shift + size) % size;
      Messages sends(comm_, piece_);
      for (const Range& part : ranges_of(parts, (comm_.rank() + shift) % size)) {
        sends.send(part.data, part.bytes, part.rank);
      }
      for (const Range& part : own) {
        co_await trade({}, Bytes(advance(part.data, 0), part.bytes), from, {type, op});
      }
      co_await sends;
    }
  }

  Task allgather(Ranges parts, Stream stream) override {
    // A broadcast packs small ranges together, which pays when each rank has many.
    const auto scattered = std::ranges::count_if(
        parts, [](const Range& part) { return !part.follows && part.bytes < packing_limit; });
    if (scattered > std::int64_t{4} * comm_.size()) return broadcast(parts, stream);
    std::int64_t bytes = 0;
    for (const Range& part : parts) bytes += part.bytes;
    if (bytes >= ring_limit * comm_.size())
      return ring_allgather(*this, parts, comm_.rank(), comm_.size());
    return doubling_allgather(*this, parts, comm_.rank(), comm_.size());
  }

 private:
  struct Reduction {
    DType type;
    Op op;
    const Finish* finish = nullptr;

    /// For every addition but the last.
    [[nodiscard]] Reduction partial() const { return {type, op}; }
  };

  static Memory allocate_buffers(MemoryTracker& tracker, std::int64_t bytes) {
    return tracker.track(::operator new(bytes), bytes, Space::host, "transport",
                         [](void* data) { ::operator delete(data); });
  }
  [[nodiscard]] std::byte* inbox(std::size_t number) const {
    return buffers_.get() + (number % 2 * piece_);
  }
  [[nodiscard]] std::byte* package() const { return buffers_.get() + (2 * piece_); }
  [[nodiscard]] Bytes piece_of(Bytes data, std::size_t number) const {
    const Bytes rest = data.subspan(std::min(number * piece_, data.size()));
    return rest.first(std::min<std::size_t>(piece_, rest.size()));
  }

  /// Runs `collective` on each large range in place, and on the small ones packed together,
  /// whose batch it is then given.
  template <class Collective>
  Task in_messages(Ranges ranges, bool reads, bool writes, Collective collective) {
    std::vector<Range> small;
    for (const Range& range : ranges) {
      if (ranges.size() > 1 && range.bytes < std::min(packing_limit, piece_)) {
        small.push_back(range);
      } else if (range.bytes > 0) {
        co_await collective(Bytes(advance(range.data, 0), range.bytes), nullptr);
      }
    }
    for (Batches batch(small, piece_); batch.next();) {
      if (reads) batch.pack(package(), 0, batch.bytes());
      co_await collective(Bytes(package(), batch.bytes()), &batch);
      if (writes) batch.unpack(package(), 0, batch.bytes());
    }
  }

  /// A stretch at a time, so that each result is sent on while it is still in cache. A stretch
  /// grows with the ranks, which keeps the last halves from being all latency.
  Task reduce_to_all(Bytes data, Reduction reduction) {
    const std::size_t stretch = piece_ * std::clamp(players(), 2, 32);
    for (std::size_t done = 0; done < data.size(); done += stretch) {
      co_await reduce_stretch(data.subspan(done, std::min(stretch, data.size() - done)), reduction);
    }
  }

  // The butterfly needs a power of two, so each surplus rank leaves its data with a neighbour.
  Task reduce_stretch(Bytes data, Reduction reduction) {
    const int me = comm_.rank();
    if (me >= 2 * surplus()) {
      co_await butterfly(data, reduction, me - surplus(), 1);
    } else if (me % 2 == 0) {
      co_await trade({}, data, me + 1, reduction.partial());
      co_await butterfly(data, reduction, me / 2, 1);
      co_await swap(data, {}, me + 1);
    } else {
      co_await trade(data, {}, me - 1, reduction);
      co_await swap({}, data, me - 1);
    }
  }

  [[nodiscard]] int players() const {
    return static_cast<int>(std::bit_floor(static_cast<unsigned>(comm_.size())));
  }
  [[nodiscard]] int surplus() const { return comm_.size() - players(); }

  /// Rabenseifner's algorithm: partners reduce a half each, go on with that half at twice the
  /// distance, and swap the results. Once the data is small, both reduce all of it.
  Task butterfly(Bytes data, Reduction reduction, int player, int distance) {
    for (; distance < players(); distance *= 2) {
      const int partner = player ^ distance;
      const int peer = partner + std::min(partner, surplus());
      if (reduction.finish == nullptr && std::ssize(data) <= std::min(halving_limit, piece_)) {
        co_await trade(data, data, peer, reduction);
        continue;
      }
      const std::size_t middle = std::min(round_up(std::ssize(data) / 2, 64), std::ssize(data));
      Bytes kept = data.first(middle);
      Bytes given = data.subspan(middle);
      if (partner < player) std::swap(kept, given);
      co_await trade(given, kept, peer,
                     2 * distance == players() ? reduction : reduction.partial());
      co_await butterfly(kept, reduction, player, 2 * distance);
      co_await swap(kept, given, peer);
      co_return;
    }
  }

  /// Sends `given`, and reduces what `peer` sends into `kept`: one piece while the next travels.
  Task trade(Bytes given, Bytes kept, int peer, Reduction reduction) {
    Messages messages(comm_, piece_);
    const auto post = [&](std::size_t number) {
      messages.receive(inbox(number), std::ssize(piece_of(kept, number)), peer);
      messages.send(piece_of(given, number).data(), std::ssize(piece_of(given, number)), peer);
    };
    post(0);
    for (std::size_t number = 0; number * piece_ < std::max(given.size(), kept.size()); ++number) {
      co_await messages;
      post(number + 1);
      absorb(piece_of(kept, number), inbox(number), peer, reduction);
    }
  }

  void absorb(Bytes mine, const std::byte* theirs, int peer, Reduction reduction) const {
    for (std::int64_t at = 0; at < std::ssize(mine); at += tile_bytes) {
      const std::int64_t bytes = std::min(tile_bytes, std::ssize(mine) - at);
      std::array<const void*, 2> terms = {mine.data() + at, theirs + at};
      // The order shows in the sign of a zero and in the payload of a NaN.
      if (peer < comm_.rank()) std::swap(terms[0], terms[1]);
      combine(mine.data() + at, terms, bytes / size_of(reduction.type), reduction.type,
              reduction.op);
      if (reduction.finish != nullptr) (*reduction.finish)(mine.data() + at, bytes);
    }
  }

  Task swap(Bytes sent, Bytes received, int peer) {
    Messages messages(comm_, piece_);
    messages.receive(received.data(), std::ssize(received), peer);
    messages.send(sent.data(), std::ssize(sent), peer);
    co_await messages;
  }

  /// A pipeline down a binary tree: a rank passes one piece on while it receives the next.
  Task spread(Bytes data, int root) {
    const int size = comm_.size();
    const int place = (comm_.rank() - root + size) % size;
    Messages messages(comm_, piece_);
    for (std::size_t number = 0; number * piece_ < data.size(); ++number) {
      const Bytes piece = piece_of(data, number);
      if (place > 0) {
        messages.receive(piece.data(), std::ssize(piece), ((place - 1) / 2 + root) % size);
      }
      co_await messages;
      for (int child = (2 * place) + 1; child <= (2 * place) + 2 && child < size; ++child) {
        messages.send(piece.data(), std::ssize(piece), (child + root) % size);
      }
    }
    co_await messages;
  }

  Comm comm_;
  std::int64_t piece_;
  Memory buffers_;  ///< Two inboxes and the package of small ranges, of one piece each.
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(Device& device, Comm comm, std::int64_t piece_bytes) {
  return std::make_unique<MpiTransport>(device, std::move(comm), piece_bytes);
}

}  // namespace lockstep::detail::inline transport
