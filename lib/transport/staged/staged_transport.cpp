#include "transport/staged/staged_transport.hpp"

#include <array>
#include <set>

#include "base/error.hpp"
#include "base/settings.hpp"

namespace lockstep::detail::inline transport {
namespace {

constexpr std::int64_t max_chunk_bytes = 4 * mib;

constexpr auto every_range = [](const Range& /*range*/) { return true; };

/// Pinned memory that holds one batch.
class Chunk {
 public:
  Chunk(Device& device, std::int64_t bytes)
      : device_(device),
        memory_(device.allocate_pinned(bytes, "transport")),
        copied_(device.make_event(false)) {}

  /// Once `ready`, the chunk has the wanted parts, and earlier copies on `stream` have left it.
  template <class Wanted>
  void fetch(const Batches& batch, Stream stream, Wanted wanted) {
    for (const auto& [range, offset] : batch.parts()) {
      if (wanted(range)) device_.copy(memory_.get() + offset, range.data, range.bytes, stream);
    }
    copied_->record(stream);
  }

  template <class Wanted>
  void deliver(const Batches& batch, Stream stream, Wanted wanted) {
    for (const auto& [range, offset] : batch.parts()) {
      if (wanted(range)) device_.copy(range.data, memory_.get() + offset, range.bytes, stream);
    }
    copied_->record(stream);
  }

  [[nodiscard]] auto ready() {
    return until([this] { return copied_->done(); });
  }

  /// The batch as it lies here, with neighbours of one rank joined.
  [[nodiscard]] std::vector<Range> ranges(const Batches& batch) const {
    std::vector<Range> result;
    for (const auto& [range, offset] : batch.parts()) {
      if (result.empty() || result.back().rank != range.rank) {
        result.push_back({memory_.get() + offset, 0, range.rank});
      }
      result.back().bytes += range.bytes;
    }
    return result;
  }

 private:
  Device& device_;
  Memory memory_;
  std::unique_ptr<Event> copied_;
};

class StagedTransport final : public Transport {
 public:
  StagedTransport(Device& device, Transport& host, StagedPlan plan)
      : Transport(device),
        host_(host),
        plan_(plan),
        chunk_bytes_(std::min(plan.piece_bytes, max_chunk_bytes)),
        chunks_{Chunk(device, chunk_bytes_), Chunk(device, chunk_bytes_)} {}

  [[nodiscard]] TransportKind kind() const override { return plan_.kind; }

  Task allreduce(Ranges ranges, DType type, Op op, Stream stream) override {
    return pipeline(ranges, stream, every_range, every_range, [this, type, op](Ranges staged) {
      return host_.allreduce(staged, type, op, nullptr);
    });
  }

  Task broadcast(Ranges ranges, Stream stream) override {
    const auto own = [this](const Range& range) { return range.rank == plan_.rank; };
    return pipeline(ranges, stream, own, std::not_fn(own),
                    [this](Ranges staged) { return host_.broadcast(staged, nullptr); });
  }

  Task reduce_scatter(Ranges parts, DType type, Op op, Stream stream) override {
    const auto own = [this](const Range& part) { return part.rank == plan_.rank; };
    return pipeline(parts, stream, every_range, own, [this, type, op](Ranges staged) {
      return host_.reduce_scatter(staged, type, op, nullptr);
    });
  }

  // In round `shift` every rank sends that far to its right, so each sender has a receiver.
  Task alltoall(Ranges sends, Ranges receives, Stream stream) override {
    refuse_capture(stream);
    Chunk& outbox = chunks_[0];
    Chunk& inbox = chunks_[1];
    std::set<int> shifts;
    for (const Range& to : sends) shifts.insert((to.rank - plan_.rank + plan_.size) % plan_.size);
    for (const Range& from : receives) {
      shifts.insert((plan_.rank - from.rank + plan_.size) % plan_.size);
    }
    for (const int shift : shifts) {
      const auto to_right = ranges_of(sends, (plan_.rank + shift) % plan_.size);
      const auto from_left = ranges_of(receives, (plan_.rank - shift + plan_.size) % plan_.size);
      Batches out(to_right, chunk_bytes_);
      Batches in(from_left, chunk_bytes_);
      while (true) {
        const bool sending = out.next();
        if (!in.next() && !sending) break;
        outbox.fetch(out, stream, every_range);
        co_await outbox.ready();
        const std::vector<Range> leaving = outbox.ranges(out);
        const std::vector<Range> arriving = inbox.ranges(in);
        co_await host_.alltoall(leaving, arriving, nullptr);
        inbox.deliver(in, stream, every_range);
      }
    }
    co_await inbox.ready();
  }

 private:
  void refuse_capture(Stream stream) const {
    if (!device().capturing(stream)) return;
    fail(ErrorCode::unsupported,
         "collectives that are staged through host memory cannot be captured in a graph. Give "
         "each rank a GPU of its own, in a build with NCCL.");
  }

  /// The next batch leaves the GPU while `collective` works on this one.
  template <class Reads, class Writes, class Collective>
  Task pipeline(Ranges ranges, Stream stream, Reads reads, Writes writes, Collective collective) {
    refuse_capture(stream);
    Batches ahead(ranges, chunk_bytes_);
    Batches batch(ranges, chunk_bytes_);
    if (ahead.next()) chunks_[0].fetch(ahead, stream, reads);
    for (std::size_t turn = 0; batch.next(); turn ^= 1) {
      if (ahead.next()) chunks_[turn ^ 1].fetch(ahead, stream, reads);
      co_await chunks_[turn].ready();
      const std::vector<Range> staged = chunks_[turn].ranges(batch);
      co_await collective(staged);
      chunks_[turn].deliver(batch, stream, writes);
    }
    // The next task may use the chunks on another stream.
    for (Chunk& chunk : chunks_) co_await chunk.ready();
  }

  Transport& host_;
  StagedPlan plan_;
  std::int64_t chunk_bytes_;
  std::array<Chunk, 2> chunks_;
};

}  // namespace

std::unique_ptr<Transport> make_staged_transport(Device& device, Transport& host, StagedPlan plan) {
  return std::make_unique<StagedTransport>(device, host, plan);
}

}  // namespace lockstep::detail::inline transport
