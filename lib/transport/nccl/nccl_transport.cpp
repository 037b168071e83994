#include "transport/nccl/nccl_transport.hpp"

#include <future>
#include <thread>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "transport/nccl/communicator.hpp"

namespace lockstep::detail {
namespace {

/// NCCL's allocations come in multiples of 2 MiB, and small messages gain nothing from them.
constexpr std::int64_t least_registered_bytes = mib;
/// Bounds the work that NCCL plans for one launch.
constexpr std::size_t most_in_a_group = 1024;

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

class NcclTransport final : public Transport {
 public:
  NcclTransport(Device& device, Comm comm, std::shared_ptr<Communicator> nccl)
      : Transport(device), comm_(std::move(comm)), nccl_(std::move(nccl)) {}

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
    const DeviceScope scope = device().enter();
    const auto add = [&](ncclComm_t comm, std::size_t index) {
      const bool sending = index < sends.size();
      const Range& range = sending ? sends[index] : receives[index - sends.size()];
      if (range.bytes == 0) return ncclSuccess;
      return sending ? ncclSend(range.data, range.bytes, ncclUint8, range.rank, comm, stream)
                     : ncclRecv(range.data, range.bytes, ncclUint8, range.rank, comm, stream);
    };
    nccl_->group("ncclSend or ncclRecv", 0, sends.size() + receives.size(), add);
    co_return;
  }

  Task reduce_scatter(Ranges parts, DType type, Op op, Stream stream) override {
    const ncclDataType_t element = nccl_type(type);
    const bool even = is_even(parts);
    launch("ncclReduceScatter", even ? parts.subspan(comm_.rank(), 1) : parts,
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
    launch("ncclAllGather", parts.subspan(comm_.rank(), 1), [&](ncclComm_t comm, const Range& own) {
      return ncclAllGather(own.data, parts[0].data, own.bytes, ncclUint8, comm, stream);
    });
  }

  Task allocate(Allocation& result, std::int64_t bytes, std::string_view purpose) override {
    Memory memory = bytes < least_registered_bytes ? Memory() : allocate_registered(bytes, purpose);
    // A buffer that is registered on only some ranks makes NCCL hang.
    std::int64_t everywhere = memory ? 1 : 0;
    co_await comm_.agree_on(everywhere, MPI_MIN);
    if (everywhere == 0) co_return;

    const OwnedStream stream = device().make_stream();
    const std::unique_ptr<Event> zeroed = device().make_event(false);
    device().zero(memory.get(), bytes, stream.get());
    zeroed->record(stream.get());
    co_await until([&] { return zeroed->done(); });
    result.memory = std::move(memory);
  }

 private:
  /// Whether the ranks own equal parts of one array, in order, as NCCL's own reduce-scatter and
  /// all-gather need. Other parts take one grouped reduce or broadcast each, as they do in PyTorch.
  [[nodiscard]] bool is_even(Ranges parts) const {
    if (std::ssize(parts) != comm_.size()) return false;
    for (int rank = 0; rank < comm_.size(); ++rank) {
      const Range& part = parts[rank];
      if (part.rank != rank || part.bytes != parts[0].bytes || (rank > 0 && !part.follows) ||
          part.data != advance(parts[0].data, rank * part.bytes)) {
        return false;
      }
    }
    return true;
  }

  template <class Add>
  void launch(const char* name, Ranges ranges, Add add) {
    const DeviceScope scope = device().enter();
    for (std::size_t first = 0; first < ranges.size(); first += most_in_a_group) {
      nccl_->group(name, first, std::min(first + most_in_a_group, ranges.size()),
                   [&](ncclComm_t comm, std::size_t index) {
                     return ranges[index].bytes == 0 ? ncclSuccess : add(comm, ranges[index]);
                   });
    }
  }

  /// Empty where NCCL cannot give or register it.
  Memory allocate_registered(std::int64_t bytes, std::string_view purpose) {
    const DeviceScope scope = device().enter();
    void* data = nullptr;
    if (ncclMemAlloc(&data, bytes) != ncclSuccess) {
      cudaGetLastError();  // The program would take it for an error of its own.
      return {};
    }
    void* handle = nullptr;
    bool registered = false;
    nccl_->call("ncclCommRegister", [&](ncclComm_t comm) {
      const ncclResult_t status = ncclCommRegister(comm, data, bytes, &handle);
      registered = status == ncclSuccess || status == ncclInProgress;
      return registered ? status : ncclSuccess;
    });
    Memory memory = device().book().enter(data, bytes, Space::device, purpose,
                                          [this, handle](void* owned) { release(owned, handle); });
    if (!registered) memory.reset();
    return memory;
  }

  void release(void* data, void* handle) noexcept {
    warn_on_error([&] {
      const DeviceScope scope = device().enter();
      // Unlike cudaFree, ncclMemFree unmaps at once, under any kernel that still uses the memory.
      // Freeing a token allocation first waits for those kernels.
      std::ignore = device().allocate(1, "transport");
      if (handle != nullptr && !nccl_->ended()) {
        nccl_->call("ncclCommDeregister",
                    [&](ncclComm_t comm) { return ncclCommDeregister(comm, handle); });
      }
      check_nccl(ncclMemFree(data), "ncclMemFree");
    });
  }

  UnwindDetector unwind_;
  Comm comm_;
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
Task open_nccl_transport(std::unique_ptr<Transport>& result, Device& device, Comm comm,
                         const std::string& id) {
  ncclUniqueId unique_id{};
  id.copy(std::data(unique_id.internal), sizeof unique_id.internal);
  const auto nccl = std::make_shared<Communicator>(device.gpu(), comm.rank(), comm.size());
  std::packaged_task<void()> task([nccl, unique_id] { nccl->connect(unique_id); });
  std::future<void> connected = task.get_future();
  std::thread(std::move(task)).detach();

  const std::shared_ptr<void> on_exit(nullptr, [&](void*) {
    if (!result) nccl->abort();
  });
  co_await until([&] {
    return connected.wait_for(std::chrono::microseconds(100)) == std::future_status::ready;
  });
  connected.get();
  result = std::make_unique<NcclTransport>(device, std::move(comm), nccl);
}

}  // namespace lockstep::detail
