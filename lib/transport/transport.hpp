// Collectives on one kind of memory, behind one interface. A transport knows nothing of deadlines:
// it returns tasks, which the team drives. One task runs at a time, in one order on every rank.
#pragma once

#include <lockstep/team.hpp>

#include <algorithm>
#include <functional>
#include <span>

#include "base/shape.hpp"
#include "base/task.hpp"
#include "device/device.hpp"

namespace lockstep::detail::inline transport {

struct Range {
  void* data = nullptr;
  std::int64_t bytes = 0;
  int rank = 0;  ///< The root of a broadcast, the owner of a part, or the peer of an all-to-all.
  /// Whether every rank names the same part of one allocation that `Transport::allocate` shared.
  bool shared = false;
  /// Whether on every rank it continues the range before it, after padding that may be sent along.
  bool follows = false;
};

/// Every rank lists ranges of the same sizes, in the same order.
using Ranges = std::span<const Range>;

/// Sees a stretch of a sum where it lies, and may change it.
using Finish = std::function<void(std::byte* data, std::int64_t bytes)>;

struct Allocation {
  Memory memory;
  bool shared = false;  ///< Whether the other ranks of the node can address it.
};

class Transport {
 public:
  explicit Transport(Device& device) : device_(device) {}
  virtual ~Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  [[nodiscard]] virtual TransportKind kind() const = 0;

  /// Throws if `allreduce` cannot take this type.
  virtual void require_reducible(DType /*type*/) const {}
  /// In place; every rank gets the same bits.
  virtual Task allreduce(Ranges ranges, DType type, Op op, Stream stream) = 0;
  /// For several ranks' host memory: an allreduce in which each element of the sum passes through
  /// `finish` on exactly one rank, before the others get it.
  virtual Task sum_and_finish(Ranges ranges, DType type, const Finish& finish);
  /// Copies each range from its own root to all ranks.
  virtual Task broadcast(Ranges ranges, Stream stream) = 0;
  /// Reduces each part over the ranks, in place on its owner. The other ranks' copies are
  /// unchanged.
  virtual Task reduce_scatter(Ranges parts, DType type, Op op, Stream stream) = 0;
  /// Copies each part from its owner to all ranks. A rank may own any number, of any sizes.
  virtual Task allgather(Ranges parts, Stream stream) { return broadcast(parts, stream); }
  /// Ranges between two ranks pair up in order. None is to this rank itself, and a rank that has
  /// none need not take part.
  virtual Task alltoall(Ranges sends, Ranges receives, Stream stream) = 0;
  /// Makes the connections for all-to-alls that send `to` some ranks and receive `from` others,
  /// where making them later would hold up a step. Each of those ranks makes the matching call.
  virtual Task connect(std::span<const int> /*to*/, std::span<const int> /*from*/) { return {}; }

  /// Collective. Zeroed memory of the kind that this transport moves fastest. Where that kind
  /// cannot be had, `result` stays empty on every rank.
  virtual Task allocate(Allocation& /*result*/, std::int64_t /*bytes*/,
                        std::string_view /*purpose*/) {
    return {};
  }

  /// Whether tasks only queue work on their stream, and so neither suspend nor call MPI.
  [[nodiscard]] virtual bool queues() const { return false; }
  /// What has gone wrong in the background, if anything. Any thread may ask.
  [[nodiscard]] virtual std::string background_error() { return {}; }
  /// Frees streams from work that will never finish. Any thread may call it; it takes bounded time.
  virtual void abort() noexcept {}

 protected:
  [[nodiscard]] Device& device() const { return device_; }

 private:
  Device& device_;
};

/// For a team of one rank, where every collective is already done.
std::unique_ptr<Transport> make_lone_transport(Device& device);

/// Cuts a list of ranges into batches that each fit a buffer. Small ranges share a batch.
class Batches {
 public:
  struct Part {
    Range range;
    std::int64_t offset;  ///< Within the buffer, where parts lie back to back.
  };

  /// `capacity` is a multiple of the size of an element.
  Batches(Ranges ranges, std::int64_t capacity) : rest_(ranges), capacity_(capacity) {}

  /// Moves to the next batch; false when there is none.
  bool next();
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  /// Calls `visit(data, offset, bytes)` for what the parts have between two offsets of the buffer.
  template <class Visit>
  void for_each(std::int64_t begin, std::int64_t end, Visit visit) const {
    const auto end_of = [](const Part& part) { return part.offset + part.range.bytes; };
    for (auto part = std::ranges::upper_bound(parts_, begin, {}, end_of);
         part != parts_.end() && part->offset < end; ++part) {
      const auto& [range, offset] = *part;
      const std::int64_t first = std::max(begin, offset);
      const std::int64_t last = std::min(end, offset + range.bytes);
      if (first < last) visit(advance(range.data, first - offset), first, last - first);
    }
  }
  /// Copy that stretch of a batch of host memory into the buffer, and back.
  void pack(std::byte* buffer, std::int64_t begin, std::int64_t end) const;
  void unpack(const std::byte* buffer, std::int64_t begin, std::int64_t end) const;

 private:
  Ranges rest_;
  std::int64_t capacity_;
  std::int64_t taken_ = 0;  ///< Bytes of the first range of `rest_` that earlier batches took.
  std::vector<Part> parts_;
  std::int64_t bytes_ = 0;
};

/// An all-gather in log2(ranks) all-to-alls, by Bruck's method: a rank starts with its own parts,
/// and in each round doubles the number of ranks whose parts it has.
Task doubling_allgather(Transport& transport, Ranges parts, int rank, int ranks);

/// An all-gather in which each part goes round the ranks in order. That takes more rounds, but with
/// consecutive ranks on a node, a part leaves each node only once.
Task ring_allgather(Transport& transport, Ranges parts, int rank, int ranks);

/// Cuts an array into a slice for each rank, leaving out the empty ones.
std::vector<Range> even_slices(Range whole, DType type, int ranks);

/// The ranges whose `rank` is `peer`.
std::vector<Range> ranges_of(Ranges ranges, int peer);

}  // namespace lockstep::detail::inline transport
