#include "transport/nccl/communicator.hpp"

#include <future>
#include <thread>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "base/thread.hpp"

// NCCL has this from 2.28.7 on. It is weak so that the library also loads beside an older one.
// NOLINTNEXTLINE(readability-redundant-declaration, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::weak]] ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

namespace lockstep::detail::inline transport {
namespace {

using namespace std::chrono_literals;

/// Large enough for NCCL to choose the algorithms that it uses for buckets.
constexpr std::size_t warm_up_bytes = 4 * mib;

void check_runtime(cudaError_t status, const char* name) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::out_of_memory : ErrorCode::device,
       "{} failed while NCCL was set up: {}", name, cudaGetErrorString(status));
}

std::string describe_status(ncclResult_t status, ncclComm_t comm) {
  const std::string_view detail = ncclGetLastError(comm);
  return fmt::format("{}{}{}", ncclGetErrorString(status), detail.empty() ? "" : ": ", detail);
}

}  // namespace

void check_nccl(ncclResult_t status, const char* name, ncclComm_t comm) {
  if (status == ncclSuccess) return;
  fail(ErrorCode::transport,
       "{} failed: {}. NCCL_DEBUG=WARN shows more, and LOCKSTEP_TRANSPORT=mpi does without NCCL.",
       name, describe_status(status, comm));
}

void Communicator::connect(const ncclUniqueId& id) {
  check_runtime(cudaSetDevice(gpu_), "cudaSetDevice");
  ncclComm_t comm = nullptr;
  const ncclResult_t status = ncclCommInitRank(&comm, size_, id, rank_);
  comm_ = comm;
  if (status != ncclSuccess && status != ncclInProgress) {
    // NCCL may hand out a communicator even so.
    const std::shared_ptr<void> on_exit(nullptr, [this](void*) { abort(); });
    check_nccl(status, "ncclCommInitRank");
  }
  if (ended_) free_once_unused();  // The abort came while there was nothing to free.
  call("ncclCommInitRank", [status](ncclComm_t) { return status; });
  warm_up();
}

void Communicator::warm_up() {
  cudaStream_t stream = nullptr;
  check_runtime(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  const std::shared_ptr<void> owned_stream(stream, [stream](void*) { cudaStreamDestroy(stream); });
  char* data = nullptr;
  check_runtime(cudaMalloc(&data, warm_up_bytes), "cudaMalloc");
  // After a failure a kernel may be stuck, and freeing would wait for it: the memory is left.
  check_runtime(cudaMemsetAsync(data, 0, warm_up_bytes, stream), "cudaMemsetAsync");

  for (const std::size_t part : {sizeof(float), warm_up_bytes / size_}) {
    call("ncclAllReduce", [&](ncclComm_t comm) {
      return ncclAllReduce(data, data, part * size_ / sizeof(float), ncclFloat, ncclSum, comm,
                           stream);
    });
    call("ncclBroadcast", [&](ncclComm_t comm) {
      return ncclBroadcast(data, data, part * size_, ncclUint8, 0, comm, stream);
    });
    call("ncclAllGather", [&](ncclComm_t comm) {
      return ncclAllGather(data + (part * rank_), data, part, ncclUint8, comm, stream);
    });
  }
  wait_for(stream);
  check_runtime(cudaFree(data), "cudaFree");
}

void Communicator::wait_for(cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady) {
    call("NCCL's first collective", [](ncclComm_t) { return ncclInProgress; });
    std::this_thread::yield();
  }
  check_runtime(status, "cudaStreamQuery");
}

void Communicator::call(const char* name, const std::function<ncclResult_t(ncclComm_t)>& calls) {
  const BlockingCalls::Scope scope(*blocking_calls_, name);
  const std::shared_lock lock(in_use_);
  ncclResult_t status = ended_ ? ncclSuccess : calls(comm_);
  while (status == ncclInProgress && !ended_) {
    check_nccl(ncclCommGetAsyncError(comm_, &status), "ncclCommGetAsyncError");
    if (status == ncclInProgress) std::this_thread::yield();
  }
  if (ended_) fail(ErrorCode::transport, "{} failed: the communicator has been aborted", name);
  check_nccl(status, name, comm_);
}

void Communicator::group(const char* name, std::size_t count,
                         const std::function<ncclResult_t(ncclComm_t, std::size_t)>& add) {
  call(name, [&](ncclComm_t comm) {
    ncclResult_t status = ncclGroupStart();
    if (status != ncclSuccess) return status;
    const auto good = [&] { return status == ncclSuccess || status == ncclInProgress; };
    for (std::size_t index = 0; index < count && good(); ++index) status = add(comm, index);
    const ncclResult_t launched = ncclGroupEnd();
    return good() ? launched : status;
  });
}

std::string Communicator::background_error() {
  const std::shared_lock lock(in_use_, std::try_to_lock);
  ncclResult_t status = ncclSuccess;
  if (lock && !ended_) ncclCommGetAsyncError(comm_, &status);
  if (status == ncclSuccess || status == ncclInProgress) return {};
  return fmt::format("NCCL failed: {}", describe_status(status, comm_));
}

void Communicator::close() {
  if (ended_) return;
  call("ncclCommFinalize, which waits for captured graphs to be destroyed,", ncclCommFinalize);
  if (ended_.exchange(true)) return;
  const BlockingCalls::Scope scope(*blocking_calls_, "ncclCommDestroy");
  const std::unique_lock lock(in_use_);
  check_nccl(ncclCommDestroy(comm_.exchange(nullptr)), "ncclCommDestroy");
}

// ncclCommAbort frees the communicator under any thread that is still inside it. Revoking frees
// nothing, and makes that thread return. Where it does not, the watchdog ends the process.
void Communicator::free_once_unused() {
  cudaSetDevice(gpu_);
  std::unique_lock lock(in_use_, 500ms);
  if (!lock) {
    if (ncclCommRevoke != nullptr) ncclCommRevoke(comm_, 0);
    lock.lock();
  }
  if (ncclComm_t comm = comm_.exchange(nullptr)) ncclCommAbort(comm);
}

void Communicator::abort() noexcept {
  if (ended_.exchange(true) || comm_ == nullptr) return;
  warn_on_error([this] {
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> aborted = done->get_future();
    start_thread("aborting NCCL", [self = shared_from_this(), done] {
      self->free_once_unused();
      done->set_value();
    }).detach();
    if (aborted.wait_for(5s) == std::future_status::timeout) {
      warn("NCCL's abort has not returned, and is left behind");
    }
  });
}

}  // namespace lockstep::detail::inline transport
