#include "transport/shm/shm_transport.hpp"

#include <limits>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/host/combine.hpp"
#include "transport/mpi/mpi_transport.hpp"

namespace lockstep::detail::inline transport {
namespace {

constexpr std::int64_t cache_line = 64;
/// On one node a slot should stay in cache. Between nodes it must also pay for a round of messages.
constexpr std::int64_t node_slot_bytes = mib, network_slot_bytes = 2 * mib;
/// While a rank reads no more than this from its peers, one barrier beats sharing out the work.
constexpr std::int64_t one_barrier_limit = 8 * kib;
/// A sum is written to the peers in stretches that are still in the first-level cache.
constexpr std::int64_t stretch_bytes = 16 * kib;

bool all_shared(Ranges ranges) { return std::ranges::all_of(ranges, &Range::shared); }

class ShmTransport final : public Transport {
 public:
  ShmTransport(Device& device, const Comm& team, const Comm& node, ShmPlan plan)
      : Transport(device),
        team_(team.duplicate()),
        memory_(node.duplicate(), device.tracker()),
        lanes_(plan.lanes),
        slot_bytes_(std::min(plan.piece_bytes * plan.lanes,
                             plan.nodes == 1 ? node_slot_bytes : network_slot_bytes)),
        lane_batch_bytes_(2 * plan.piece_bytes * plan.lanes),
        messages_(make_mpi_transport(device, team.duplicate(), plan.piece_bytes)),
        terms_(node.size()) {
    if (plan.nodes > 1) {
      lane_ =
          make_mpi_transport(device, team.split(std::min(node.rank(), lanes_)), plan.piece_bytes);
    }
  }

  Task open() {
    co_await memory_.open();
    co_await allocate_everywhere(slots_, 2 * slot_bytes_, "transport");
    for (int rank = 0; usable() && rank < memory_.size(); ++rank) {
      peer_slots_.push_back(memory_.peer(rank, slots_.get()));
    }
  }
  [[nodiscard]] bool usable() const { return slots_ != nullptr; }
  [[nodiscard]] SharedMemory& memory() { return memory_; }

  [[nodiscard]] TransportKind kind() const override { return TransportKind::shm; }

  Task allreduce(Ranges ranges, DType type, Op op, Stream /*stream*/) override {
    return reduce(ranges, {type, op});
  }

  Task sum_and_finish(Ranges ranges, DType type, const Finish& finish) override {
    return reduce(ranges, {type, Op::sum, &finish});
  }

  Task broadcast(Ranges ranges, Stream stream) override {
    if (lane_) return messages_->broadcast(ranges, stream);
    return all_shared(ranges) ? copy_from_roots(ranges) : broadcast_through_slots(ranges);
  }

  Task reduce_scatter(Ranges parts, DType type, Op op, Stream stream) override {
    return messages_->reduce_scatter(parts, type, op, stream);
  }

  Task allgather(Ranges parts, Stream stream) override {
    return lane_ ? messages_->allgather(parts, stream) : broadcast(parts, stream);
  }

  // MPI moves a message within a node in one copy, where slots would take two.
  Task alltoall(Ranges sends, Ranges receives, Stream stream) override {
    return messages_->alltoall(sends, receives, stream);
  }

  Task allocate(Allocation& result, std::int64_t bytes, std::string_view purpose) override {
    co_await allocate_everywhere(result.memory, bytes, purpose);
    result.shared = result.memory != nullptr;
    if (!result.shared && team_.rank() == 0 && !std::exchange(warned_, true)) {
      warn(
          fmt::format("/dev/shm has no room for {} of {} a rank, so steps take extra copies. "
                      "Enlarge it, as with docker run --shm-size, and check ulimit -f.",
                      describe_bytes(bytes), purpose));
    }
  }

 private:
  struct Slice {
    std::int64_t begin, end;
  };

  struct Reduction {
    DType type;
    Op op;
    const Finish* finish = nullptr;
  };

  Task reduce(Ranges ranges, Reduction reduction) {
    return all_shared(ranges) ? reduce_in_place(ranges, reduction)
                              : reduce_through_slots(ranges, reduction);
  }

  /// Adds up `terms_`. Without a lane to follow, that is the last addition.
  void add_terms(std::byte* sum, std::int64_t bytes, Reduction reduction) const {
    combine(sum, terms_, bytes / size_of(reduction.type), reduction.type, reduction.op);
    if (reduction.finish != nullptr && !lane_) (*reduction.finish)(sum, bytes);
  }

  /// Nodes must agree, because shared and private memory are sliced differently.
  Task allocate_everywhere(Memory& result, std::int64_t bytes, std::string_view purpose) {
    if (memory_.usable()) co_await memory_.allocate(result, bytes, purpose);
    std::int64_t allocated = result ? 1 : 0;
    if (lane_) co_await team_.agree_on(allocated, MPI_MIN);
    if (allocated == 0) result.reset();
  }

  /// What `rank` reduces, out of `bytes`. It is empty for a rank that has no lane.
  [[nodiscard]] Slice slice_of(int rank, std::int64_t bytes) const {
    const std::int64_t share = round_up(divide_up(bytes, lanes_), cache_line);
    return {std::min(rank * share, bytes), std::min((rank + 1) * share, bytes)};
  }

  /// Follows a batch that has no closing barrier. Peers may still read the slot, but are done with
  /// it by the time this rank passes a barrier for the other one.
  void turn_slots() { slot_offset_ = slot_bytes_ - slot_offset_; }
  [[nodiscard]] std::byte* slot(int rank) const { return peer_slots_[rank] + slot_offset_; }

  /// Reduces a slice of the batch over the node, taking this rank's term from where it lies.
  void reduce_slots(const Batches& batch, Slice slice, Reduction reduction) {
    batch.for_each(slice.begin, slice.end, [&](std::byte* data, auto offset, auto bytes) {
      for (int rank = 0; rank < memory_.size(); ++rank) terms_[rank] = slot(rank) + offset;
      terms_[memory_.rank()] = data;
      add_terms(data, bytes, reduction);
    });
  }

  /// Writes results over the peers' terms: each cache line then crosses once in each direction.
  void return_to_slots(const Batches& batch, Slice slice) {
    for (int rank = 0; rank < memory_.size(); ++rank) {
      if (rank != memory_.rank()) batch.pack(slot(rank), slice.begin, slice.end);
    }
  }

  /// Reduces this rank's slice of the batch between the nodes.
  Task reduce_over_lane(const Batches& batch, Slice slice, Reduction reduction) {
    std::vector<Range> ranges;
    batch.for_each(slice.begin, slice.end, [&](std::byte* data, auto /*offset*/, auto bytes) {
      ranges.push_back({data, bytes});
    });
    const auto [type, op, finish] = reduction;
    Task task = finish != nullptr ? lane_->sum_and_finish(ranges, type, *finish)
                                  : lane_->allreduce(ranges, type, op, nullptr);
    co_await task;
  }

  Task reduce_through_slots(Ranges ranges, Reduction reduction) {
    const int me = memory_.rank();
    for (Batches batch(ranges, slot_bytes_); batch.next();) {
      const std::int64_t bytes = batch.bytes();
      if (!lane_ && reduction.finish == nullptr &&
          bytes * (memory_.size() - 1) <= one_barrier_limit) {
        batch.pack(slot(me), 0, bytes);
        co_await memory_.barrier();
        reduce_slots(batch, {0, bytes}, reduction);
        turn_slots();
        continue;
      }
      const Slice mine = slice_of(me, bytes);
      batch.pack(slot(me), 0, mine.begin);
      batch.pack(slot(me), mine.end, bytes);
      co_await memory_.barrier();
      for (std::int64_t at = mine.begin; at < mine.end; at += stretch_bytes) {
        const Slice stretch = {at, std::min(at + stretch_bytes, mine.end)};
        reduce_slots(batch, stretch, reduction);
        if (!lane_) return_to_slots(batch, stretch);
      }
      if (lane_) {
        co_await reduce_over_lane(batch, mine, reduction);
        return_to_slots(batch, mine);
      }
      co_await memory_.barrier();
      batch.unpack(slot(me), 0, mine.begin);
      batch.unpack(slot(me), mine.end, bytes);
    }
  }

  /// Calls `visit(mine, stride, bytes)` for each stretch of a slice of shared ranges. Rank `r` has
  /// its counterpart at `mine + (r - rank) * stride`.
  template <class Visit>
  void for_each_stretch(const Batches& batch, Slice slice, Visit visit) const {
    batch.for_each(slice.begin, slice.end, [&](std::byte* data, auto /*offset*/, auto bytes) {
      const std::int64_t stride = memory_.peer(memory_.rank() + 1, data) - data;
      for (std::int64_t at = 0; at < bytes; at += stretch_bytes) {
        visit(data + at, stride, std::min(stretch_bytes, bytes - at));
      }
    });
  }

  Task reduce_in_place(Ranges ranges, Reduction reduction) {
    // Between nodes, a slice should still be in cache when it comes back.
    const std::int64_t most = lane_ ? lane_batch_bytes_ : std::numeric_limits<std::int64_t>::max();
    for (Batches batch(ranges, most); batch.next();)
      co_await reduce_batch_in_place(batch, reduction);
  }

  Task reduce_batch_in_place(const Batches& batch, Reduction reduction) {
    const int me = memory_.rank();
    const Slice mine = slice_of(me, batch.bytes());
    const auto publish = [&](std::byte* data, std::int64_t stride, std::int64_t bytes) {
      for (int rank = 0; rank < memory_.size(); ++rank) {
        if (rank != me) std::memcpy(data + ((rank - me) * stride), data, bytes);
      }
    };
    co_await memory_.barrier();
    for_each_stretch(batch, mine, [&](std::byte* data, std::int64_t stride, std::int64_t bytes) {
      for (int rank = 0; rank < memory_.size(); ++rank)
        terms_[rank] = data + ((rank - me) * stride);
      add_terms(data, bytes, reduction);
      if (!lane_) publish(data, stride, bytes);
    });
    if (lane_) {
      co_await reduce_over_lane(batch, mine, reduction);
      for_each_stretch(batch, mine, publish);
    }
    co_await memory_.barrier();
  }

  Task broadcast_through_slots(Ranges ranges) {
    const int me = memory_.rank();
    for (Batches batch(ranges, slot_bytes_); batch.next();) {
      for (const auto& [range, offset] : batch.parts()) {
        if (range.rank == me) std::memcpy(slot(me) + offset, range.data, range.bytes);
      }
      co_await memory_.barrier();
      for (const auto& [range, offset] : batch.parts()) {
        if (range.rank != me) std::memcpy(range.data, slot(range.rank) + offset, range.bytes);
      }
      turn_slots();
    }
  }

  Task copy_from_roots(Ranges ranges) {
    co_await memory_.barrier();
    for (const Range& range : ranges) {
      if (range.rank != memory_.rank() && range.bytes > 0) {
        std::memcpy(range.data, memory_.peer(range.rank, range.data), range.bytes);
      }
    }
    co_await memory_.barrier();
  }

  Comm team_;
  SharedMemory memory_;
  int lanes_;
  std::int64_t slot_bytes_;
  std::int64_t lane_batch_bytes_;
  std::unique_ptr<Transport> messages_;  ///< Over the whole team.
  std::unique_ptr<Transport> lane_;      ///< Over one rank of each node; null on a single node.
  Memory slots_;
  std::vector<std::byte*> peer_slots_;
  std::int64_t slot_offset_ = 0;
  std::vector<const void*> terms_;
  bool warned_ = false;
};

}  // namespace

Task open_shm_transport(ShmConnection& result, Device& device, const Comm& team, const Comm& node,
                        ShmPlan plan) {
  auto transport = std::make_unique<ShmTransport>(device, team, node, plan);
  co_await transport->open();
  if (!transport->usable()) co_return;
  result.memory = &transport->memory();
  result.transport = std::move(transport);
}

}  // namespace lockstep::detail::inline transport
