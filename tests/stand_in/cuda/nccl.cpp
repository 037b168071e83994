// The stand-in's NCCL. A message is a file in the test's scratch folder, so that a stream's thread
// can wait for another rank with no help from MPI.
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>

#include "device/host/combine.hpp"
#include "stand_in/cuda/machine.hpp"
#include "support/test.hpp"

using namespace lockstep::stand_in;

/// Only one thread at a time sends and receives, since each operation waits for the one before.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  void send(int to, const void* data, std::size_t bytes) {
    const std::string path = fmt::format("{}.{}-{}.{}", id, rank, to, sent[to]++);
    std::ofstream(path + "~").write(static_cast<const char*>(data), static_cast<long>(bytes));
    std::rename((path + "~").c_str(), path.c_str());
  }

  void receive(int from, void* data, std::size_t bytes) {
    const std::string path = fmt::format("{}.{}-{}.{}", id, from, rank, received[from]++);
    while (access(path.c_str(), R_OK) != 0) {
      if (aborted) return;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    if (std::filesystem::file_size(path) != bytes) status = ncclInvalidUsage;
    std::ifstream(path).read(static_cast<char*>(data), static_cast<long>(bytes));
    std::filesystem::remove(path);
  }

  void broadcast(const void* from, void* to, std::size_t bytes, int root) {
    if (rank != root) return receive(root, to, bytes);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != root) send(peer, from, bytes);
    }
    std::memmove(to, from, bytes);
  }

  void allgather(const void* mine, void* all, std::size_t bytes) {
    for (int root = 0; root < size; ++root) {
      broadcast(mine, static_cast<char*>(all) + (root * bytes), bytes, root);
    }
  }

  ncclResult_t enqueue(cudaStream_t stream, const std::function<void()>& operation) {
    const cudaError_t queued = entry([&] {
      require(machine().use_gpu() == gpu, cudaErrorInvalidDevice);
      last = machine().launch(stream, [before = last, operation] {
        before.wait();
        operation();
      });
    });
    return queued == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
  }

  std::string id;
  int rank, size, gpu;
  std::map<int, int> sent, received;
  Marker last = done_marker();
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> status = ncclSuccess;
};

namespace {

/// A group's receives, which are queued at its end, behind its sends.
thread_local std::vector<std::function<ncclResult_t()>> postponed_receives;

lockstep::DType element_of(ncclDataType_t type) {
  using enum lockstep::DType;
  constexpr std::array in_nccl_order = {i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16};
  return in_nccl_order.at(type);
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  return count * lockstep::size_of(element_of(type));
}

void reduce(ncclComm& comm, const void* from, void* to, std::size_t count, ncclDataType_t type,
            ncclRedOp_t op, int root) {
  using lockstep::Op;
  const std::map<ncclRedOp_t, Op> ops = {
      {ncclSum, Op::sum}, {ncclMin, Op::min}, {ncclMax, Op::max}};
  const std::size_t bytes = bytes_of(count, type);
  if (comm.rank != root) return comm.send(root, from, bytes);
  std::memmove(to, from, bytes);
  std::vector<std::byte> term(bytes);
  for (int peer = 0; peer < comm.size; ++peer) {
    if (peer == root) continue;
    comm.receive(peer, term.data(), bytes);
    lockstep::detail::combine(to, std::array<const void*, 2>{to, term.data()},
                              static_cast<std::int64_t>(count), element_of(type), ops.at(op));
  }
}

ncclResult_t as_nccl(cudaError_t status) {
  return status == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NCCL's are not in our style.

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*status*/) { return "the stand-in refuses this call"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  *id = {};
  fmt::format_to_n(id->internal, sizeof id->internal - 1, "{}/nccl-{}-{}",
                   lockstep::test::scratch().string(), getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
  std::unique_ptr<ncclComm> comm(new ncclComm{id.internal, rank, size, machine().use_gpu()});
  machine().wait_for_gpu(comm->gpu, "ncclCommInitRank");
  cudaDeviceProp properties{};
  cudaGetDeviceProperties(&properties, comm->gpu);
  std::vector<std::array<char, sizeof(cudaUUID_t)>> uuids(size);
  comm->allgather(&properties.uuid, uuids.data(), sizeof(cudaUUID_t));
  if (std::set(uuids.begin(), uuids.end()).size() < uuids.size()) return ncclInvalidUsage;

  machine().locked([](Record& all) { ++all.unreleased; });
  *result = comm.release();
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  *status = comm->status;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  comm->last.wait();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  machine().use_gpu();
  machine().wait_for_gpu(comm->gpu, "ncclCommDestroy");
  machine().locked([](Record& all) { --all.unreleased; });
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->aborted = true;
  return ncclCommDestroy(comm);
}

ncclResult_t ncclMemAlloc(void** data, std::size_t bytes) {
  return as_nccl(cudaMalloc(data, bytes));
}
ncclResult_t ncclMemFree(void* data) { return as_nccl(cudaFree(data)); }

ncclResult_t ncclCommRegister(ncclComm_t /*comm*/, void* data, std::size_t /*bytes*/,
                              void** handle) {
  *handle = data;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t /*comm*/, void* /*handle*/) { return ncclSuccess; }

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  for (const auto& queue_receive : std::exchange(postponed_receives, {})) {
    if (const ncclResult_t status = queue_receive(); status != ncclSuccess) return status;
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] { comm->send(peer, data, bytes_of(count, type)); });
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  postponed_receives.emplace_back([=] {
    return comm->enqueue(stream, [=] { comm->receive(peer, data, bytes_of(count, type)); });
  });
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] { comm->broadcast(from, to, bytes_of(count, type), root); });
}

ncclResult_t ncclAllGather(const void* mine, void* all, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] { comm->allgather(mine, all, bytes_of(count, type)); });
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] { reduce(*comm, from, to, count, type, op, root); });
}

ncclResult_t ncclReduceScatter(const void* all, void* mine, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] {
    for (int root = 0; root < comm->size; ++root) {
      const char* const part = static_cast<const char*>(all) + (root * bytes_of(count, type));
      reduce(*comm, part, mine, count, type, op, root);
    }
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] {
    reduce(*comm, from, to, count, type, op, 0);
    comm->broadcast(to, to, bytes_of(count, type), 0);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
