// The stand-in's NCCL. A message is a file in the test's scratch folder, so that a stream's thread
// can wait for another rank with no help from MPI. It shares these hazards of NCCL between the GPUs
// of a node:
//
// - A send and a receive of which only one is in registered memory never finish.
// - The first send or receive between two ranks blocks the host until the other rank connects too.
// - A peer's abort or death raises no error, and an aborted kernel sends garbage for what it lacks.
// - An abort frees the communicator under any thread that is inside it. A revoke frees nothing.
// - Two ranks on one bus ID are refused.
// - A group that has no work for another rank leaks host memory.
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

using Link = std::pair<int, int>;  ///< From a rank to a rank.

namespace {
thread_local bool group_has_work = false;
}

/// Only one thread at a time sends and receives, since each operation waits for the one before.
struct ncclComm {  // NOLINT(readability-identifier-naming)
  void send(int to, const void* data, std::size_t bytes, bool registered = false) {
    const std::string path = fmt::format("{}.{}-{}.{}.{}", id, rank, to, sent[to]++, registered);
    const std::string garbage(aborted ? bytes : 0, 'G');
    std::ofstream(path + "~")
        .write(aborted ? garbage.data() : static_cast<const char*>(data), static_cast<long>(bytes));
    std::rename((path + "~").c_str(), path.c_str());
  }

  /// False if an abort comes first.
  [[nodiscard]] bool appears(const std::string& path) const {
    while (access(path.c_str(), R_OK) != 0) {
      if (aborted) return false;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return true;
  }

  void receive(int from, void* data, std::size_t bytes, bool registered = false) {
    const std::string path =
        fmt::format("{}.{}-{}.{}.{}", id, from, rank, received[from]++, registered);
    if (!appears(path)) return;
    if (std::filesystem::file_size(path) != bytes) status = ncclInvalidUsage;
    std::ifstream(path).read(static_cast<char*>(data), static_cast<long>(bytes));
    std::filesystem::remove(path);
  }

  /// Blocks until the other end of each new link has called it too.
  bool connect(const std::set<Link>& wanted) {
    std::vector<std::string> awaited;
    for (const auto& [from, to] : wanted) {
      if (!links.emplace(from, to).second) continue;
      const int peer = from == rank ? to : from;
      machine().locked([peer](Record& all) { all.peers.insert(peer); });
      std::ofstream(fmt::format("{}.link.{}-{}.{}", id, from, to, rank)).close();
      awaited.push_back(fmt::format("{}.link.{}-{}.{}", id, from, to, peer));
    }
    ++threads_inside;
    const bool connected =
        std::ranges::all_of(awaited, [&](const auto& path) { return appears(path); });
    --threads_inside;
    return connected;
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
    group_has_work = size > 1;
    if (machine().setup.peer_access_fails) return ncclUnhandledCudaError;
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
  std::set<Link> links;
  std::atomic<int> threads_inside = 0;
  Marker last = done_marker();
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> status = ncclSuccess;
};

namespace {

/// The sends and receives of a group, which are connected and then queued at its end.
struct Group {
  ncclComm_t comm = nullptr;
  std::set<Link> links;
  std::vector<std::function<ncclResult_t()>> sends, receives;
};
thread_local Group open_group;

std::map<const char*, std::size_t> registered_memory;

void register_memory(const void* data, std::size_t bytes) {
  machine().locked([&](Record& all) {
    ++all.registrations;
    registered_memory[static_cast<const char*>(data)] = bytes;
  });
}

bool is_registered(const void* data) {
  return machine().locked([at = static_cast<const char*>(data)](Record& /*all*/) {
    const auto after = registered_memory.upper_bound(at);
    return after != registered_memory.begin() &&
           at < std::prev(after)->first + std::prev(after)->second;
  });
}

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
  std::array<int, 2> own = {properties.pciBusID, 0};
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  own[1] = static_cast<int>(std::hash<std::string_view>()(host.data()));
  std::vector<std::array<int, 2>> places(size);
  comm->allgather(&own, places.data(), sizeof own);
  if (std::set(places.begin(), places.end()).size() < places.size()) return ncclInvalidUsage;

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
  if (comm->threads_inside > 0) {
    std::fputs("ncclCommAbort freed a communicator under a thread\n", stderr);
    std::abort();
  }
  comm->aborted = true;
  return ncclCommDestroy(comm);
}

extern "C" ncclResult_t ncclCommRevoke(ncclComm_t comm,
                                       int /*flags*/) {  // NOLINT(readability-identifier-naming)
  comm->aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** data, std::size_t bytes) {
  const cudaError_t status = cudaMalloc(data, bytes);
  if (status == cudaSuccess) register_memory(*data, bytes);  // As a graph's capture would.
  return as_nccl(status);
}
ncclResult_t ncclMemFree(void* data) { return as_nccl(cudaFree(data)); }

ncclResult_t ncclCommRegister(ncclComm_t /*comm*/, void* data, std::size_t bytes, void** handle) {
  register_memory(data, bytes);
  *handle = data;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t /*comm*/, void* /*handle*/) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  group_has_work = false;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const Group group = std::exchange(open_group, {});
  if (group.comm != nullptr && !group.comm->connect(group.links)) return ncclRemoteError;
  for (const auto* operations : {&group.sends, &group.receives}) {
    for (const auto& queue : *operations) {
      if (const ncclResult_t status = queue(); status != ncclSuccess) return status;
    }
  }
  if (!group_has_work) machine().locked([](Record& all) { ++all.leaked_groups; });
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  open_group.comm = comm;
  open_group.links.emplace(comm->rank, peer);
  open_group.sends.emplace_back([=, registered = is_registered(data)] {
    return comm->enqueue(stream,
                         [=] { comm->send(peer, data, bytes_of(count, type), registered); });
  });
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  open_group.comm = comm;
  open_group.links.emplace(peer, comm->rank);
  open_group.receives.emplace_back([=, registered = is_registered(data)] {
    return comm->enqueue(stream,
                         [=] { comm->receive(peer, data, bytes_of(count, type), registered); });
  });
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  machine().locked([](Record& all) { ++all.rooted_collectives; });
  return comm->enqueue(stream, [=] { comm->broadcast(from, to, bytes_of(count, type), root); });
}

ncclResult_t ncclAllGather(const void* mine, void* all, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] { comm->allgather(mine, all, bytes_of(count, type)); });
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  machine().locked([](Record& all) { ++all.rooted_collectives; });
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
