#include "transport/nccl/nccl_transport.hpp"

#include <future>

#include "base/error.hpp"
#include "base/thread.hpp"
#include "transport/nccl/communicator.hpp"

namespace lockstep::detail::inline transport {
namespace {

/// Bounds the work that NCCL plans for one launch.
constexpr std::size_t most_in_a_group = 1024;
constexpr std::int64_t greeting_bytes = 16;

ncclDataType_t nccl_type(DType type) {
  switch (type) {
    case f16:
      return ncclFloat16;
    case bf16:
      return ncclBfloat16;
    case f32:
      return ncclFloat32;
    case f64:
      return ncclFloat64;
    case i8:
      return ncclInt8;
    case u8:
      return ncclUint8;
    case i32:
      return ncclInt32;
    case u32:
      return ncclUint32;
    case i64:
      return ncclInt64;
    case u64:
      return ncclUint64;
    default:
      fail(ErrorCode::unsupported, "NCCL cannot reduce {}. Use a 32-bit type, or pass host memory.",
           name_of(type));
  }
}

ncclRedOp_t nccl_op(Op op) {
  if (op == Op::sum) return ncclSum;
  return op == Op::min ? ncclMin : ncclMax;
}

/// It takes the paths that PyTorch takes: plain device memory, with nothing registered. A send from
/// registered memory to a receive in plain memory hangs over P2P, and a registered in-switch
/// allreduce waits on the host where no abort can reach it.
class NcclTransport final : public Transport {
 public:
  NcclTransport(Device& device, const Comm& team, std::shared_ptr<Communicator> nccl)
      : Transport(device),
        rank_(team.rank()),
        size_(team.size()),
        greetings_(device.allocate(2 * greeting_bytes * size_, "transport")),
        stream_(device.make_stream()),
        nccl_(std::move(nccl)) {
    nccl_->list_calls_in(team.blocking_calls());
  }

  ~NcclTransport() override {
    if (unwind_.unwinding()) nccl_->abort();
    warn_on_error([this] {
      const DeviceScope scope = device().enter();
      nccl_->close();
    });
  }

  [[nodiscard]] TransportKind kind() const override { return TransportKind::nccl; }
  [[nodiscard]] bool queues() const override { return true; }
  [[nodiscard]] std::string background_error() override { return nccl_->background_error(); }
  void abort() noexcept override { nccl_->abort(); }
  void require_reducible(DType type) const override { nccl_type(type); }

  Task allreduce(Ranges ranges, DType type, Op op, Stream stream) override {
    const ncclDataType_t element = nccl_type(type);
    launch("ncclAllReduce", ranges, [&](ncclComm_t comm, const Range& range) {
      return ncclAllReduce(range.data, range.data, range.bytes / size_of(type), element,
                           nccl_op(op), comm, stream);
    });
    co_return;
  }

  Task broadcast(Ranges ranges, Stream stream) override {
    launch("ncclBroadcast", ranges, [&](ncclComm_t comm, const Range& range) {
      return ncclBroadcast(range.data, range.data, range.bytes, ncclUint8, range.rank, comm,
                           stream);
    });
    co_return;
  }

  // One group whatever its length: a send in one group could wait for a receive in the next.
  Task alltoall(Ranges sends, Ranges receives, Stream stream) override {
    if (!moves_data(sends) && !moves_data(receives)) co_return;
    const DeviceScope scope = device().enter();
    const auto add = [&](ncclComm_t comm, std::size_t index) {
      const bool sending = index < sends.size();
      const Range& range = sending ? sends[index] : receives[index - sends.size()];
      if (range.bytes == 0) return ncclSuccess;
      return sending ? ncclSend(range.data, range.bytes, ncclUint8, range.rank, comm, stream)
                     : ncclRecv(range.data, range.bytes, ncclUint8, range.rank, comm, stream);
    };
    nccl_->group("ncclSend or ncclRecv", sends.size() + receives.size(), add);
    co_return;
  }

  Task reduce_scatter(Ranges parts, DType type, Op op, Stream stream) override {
    const ncclDataType_t element = nccl_type(type);
    const bool even = is_even(parts);
    launch("ncclReduceScatter", even ? parts.subspan(rank_, 1) : parts,
           [&](ncclComm_t comm, const Range& part) {
             const std::size_t count = part.bytes / size_of(type);
             return even ? ncclReduceScatter(parts[0].data, part.data, count, element, nccl_op(op),
                                             comm, stream)
                         : ncclReduce(part.data, part.data, count, element, nccl_op(op), part.rank,
                                      comm, stream);
           });
    co_return;
  }

  Task allgather(Ranges parts, Stream stream) override {
    if (!is_even(parts)) co_return co_await broadcast(parts, stream);
    launch("ncclAllGather", parts.subspan(rank_, 1), [&](ncclComm_t comm, const Range& own) {
      return ncclAllGather(own.data, parts[0].data, own.bytes, ncclUint8, comm, stream);
    });
  }

  Task connect(std::span<const int> to, std::span<const int> from) override {
    const auto bytes_for = [&](std::span<const int> peers, std::byte* first) {
      std::vector<Range> ranges;
      for (const int peer : peers)
        ranges.push_back({first + (peer * greeting_bytes), greeting_bytes, peer});
      return ranges;
    };
    const std::vector<Range> sends = bytes_for(to, greetings_.get());
    const std::vector<Range> receives =
        bytes_for(from, greetings_.get() + (size_ * greeting_bytes));
    co_await alltoall(sends, receives, stream_.get());
    const std::unique_ptr<Event> connected = device().make_event(false);
    connected->record(stream_.get());
    co_await until([&] { return connected->done(); });
  }

 private:
  /// Whether the ranks own equal parts of one array, in order, as NCCL's own reduce-scatter and
  /// all-gather need. Other parts take one grouped reduce or broadcast each, as they do in PyTorch.
  [[nodiscard]] bool is_even(Ranges parts) const {
    if (std::ssize(parts) != size_) return false;
    for (int rank = 0; rank < size_; ++rank) {
      const Range& part = parts[rank];
      if (part.rank != rank || part.bytes != parts[0].bytes || (rank > 0 && !part.follows) ||
          part.data != advance(parts[0].data, rank * part.bytes)) {
        return false;
      }
    }
    return true;
  }

  /// Whether these ranges give NCCL any work. Collectives are in place, so a lone rank has none. A
  /// group without work must not be launched: NCCL 2.27 and 2.28 leak 160 bytes for each.
  [[nodiscard]] bool moves_data(Ranges ranges) const {
    return size_ > 1 &&
           std::ranges::any_of(ranges, [](const Range& each) { return each.bytes > 0; });
  }

  template <class Add>
  void launch(const char* name, Ranges ranges, Add add) {
    const DeviceScope scope = device().enter();
    for (std::size_t first = 0; first < ranges.size(); first += most_in_a_group) {
      const Ranges group = ranges.subspan(first, std::min(most_in_a_group, ranges.size() - first));
      if (!moves_data(group)) continue;
      nccl_->group(name, group.size(), [&](ncclComm_t comm, std::size_t index) {
        return group[index].bytes == 0 ? ncclSuccess : add(comm, group[index]);
      });
    }
  }

  UnwindDetector unwind_;
  int rank_, size_;
  Memory greetings_;  ///< What `connect` sends to each rank, and then what it receives.
  OwnedStream stream_;
  std::shared_ptr<Communicator> nccl_;
};

}  // namespace

std::string nccl_version() {
  int code = 0;
  check_nccl(ncclGetVersion(&code), "ncclGetVersion");
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

std::string make_nccl_id() {
  ncclUniqueId id{};
  check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return {std::begin(id.internal), std::end(id.internal)};
}

// Connecting blocks with no deadline, so a thread does it, and is left behind if the team fails.
Task open_nccl_transport(std::unique_ptr<Transport>& result, Device& device, const Comm& comm,
                         const std::string& id) {
  ncclUniqueId unique_id{};
  id.copy(std::data(unique_id.internal), sizeof unique_id.internal);
  const auto nccl = std::make_shared<Communicator>(device.gpu(), comm.rank(), comm.size());
  const auto task =
      std::make_shared<std::packaged_task<void()>>([nccl, unique_id] { nccl->connect(unique_id); });
  std::future<void> connected = task->get_future();
  start_thread("connecting NCCL", [task] { (*task)(); }).detach();

  const std::shared_ptr<void> on_exit(nullptr, [&](void*) {
    if (!result) nccl->abort();
  });
  co_await until([&] {
    return connected.wait_for(std::chrono::microseconds(100)) == std::future_status::ready;
  });
  connected.get();
  result = std::make_unique<NcclTransport>(device, comm, nccl);
}

}  // namespace lockstep::detail::inline transport
