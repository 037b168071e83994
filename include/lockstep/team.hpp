#pragma once

#include <mpi.h>

#include <lockstep/diagnostics.hpp>
#include <lockstep/types.hpp>

#include <string>

namespace lockstep {

namespace detail {
inline namespace team {
class TeamState;
}
}  // namespace detail

/// Where a team trains.
enum class DeviceKind : int { automatic, cpu, cuda };
/// `none` is what a team of one rank reports; it cannot be asked for.
enum class TransportKind : int { automatic, nccl, mpi, shm, none };
/// How a collective combines the ranks' elements.
enum class Op : int { sum, min, max };

/// A number of elements for each rank.
using Counts = std::vector<std::int64_t>;

/// The value's name, for a log. Local; no wait; fails here: invalid_argument.
LOCKSTEP_API const char* name_of(DeviceKind device);
/// The value's name, for a log. Local; no wait; fails here: invalid_argument.
LOCKSTEP_API const char* name_of(TransportKind transport);

/// An option left at its default is read from the variable named beside it.
struct TeamOptions {
  DeviceKind device = DeviceKind::automatic;           ///< LOCKSTEP_DEVICE; a GPU if there is one.
  int gpu = -1;                                        ///< This rank's CUDA device, if not -1.
  TransportKind transport = TransportKind::automatic;  ///< LOCKSTEP_TRANSPORT
  /// Lets the watchdog end a process that stays stuck outside the library after a deadline.
  bool abort_when_stuck = true;  ///< LOCKSTEP_ABORT
  /// The communicator that the team's was split from, so that sibling teams take different GPUs.
  /// All of its ranks must then construct a team at the same point.
  MPI_Comm parent = MPI_COMM_NULL;
  double timeout = 0;           ///< Seconds that any wait may last. LOCKSTEP_TIMEOUT, or 600.
  const char* trace = nullptr;  ///< A Chrome trace to write when the team ends. LOCKSTEP_TRACE
};

/// The ranks that train together, each bound to its device.
///
/// Every rank makes the collective calls in the same order, from one thread at a time. They work in
/// place, on host, device or managed memory. On host memory they return when done. On the GPU they
/// are ordered on `stream`, and may return sooner. Between a replica's `begin` and `finish` they
/// come after the buckets that `ready` has released, which must be the same on every rank.
class LOCKSTEP_API Team {
 public:
  /// Duplicates `comm`, and leaves the bound GPU current on the calling thread.
  /// Collective; waits for the ranks;
  /// fails on all: invalid_argument, device, transport, unsupported.
  explicit Team(MPI_Comm comm, const TeamOptions& options = {})
      : Team(comm, detail::sized(options)) {}
  /// The team ends once the objects made from it are gone too. `MPI_Finalize` may come first. If
  /// the other ranks do not come within 3 s, it leaves the rest to `MPI_Finalize`.
  /// Collective; waits for the ranks, and the disk if there is a trace; fails on all: mismatch.
  ~Team() = default;
  Team(Team&&) noexcept = default;
  Team& operator=(Team&&) noexcept = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  /// This rank's number, from 0. Local; no wait; no errors.
  [[nodiscard]] int rank() const;
  /// The number of ranks. Local; no wait; no errors.
  [[nodiscard]] int size() const;
  /// This rank's place among the team's ranks on its node. Local; no wait; no errors.
  [[nodiscard]] int local_rank() const;
  /// The number of the team's ranks on this node. Local; no wait; no errors.
  [[nodiscard]] int local_size() const;
  /// The number of nodes that the team spans. Local; no wait; no errors.
  [[nodiscard]] int nodes() const;
  /// The name of this rank's node. Local; no wait; no errors.
  [[nodiscard]] std::string host() const;
  /// Whether this rank trains on the CPU or on a GPU. Local; no wait; no errors.
  [[nodiscard]] DeviceKind device() const;
  /// The bound CUDA device, or -1 on the CPU. Local; no wait; no errors.
  [[nodiscard]] int gpu() const;
  /// How many threads this rank's passes over its replicas use: on the CPU, LOCKSTEP_THREADS, or
  /// OMP_NUM_THREADS, or its share of the cores that it is bound to. On a GPU it is 1.
  /// Local; no wait; no errors.
  [[nodiscard]] int threads() const;
  /// What moves the memory of `device()`. Local; no wait; no errors.
  [[nodiscard]] TransportKind transport() const;

  /// Copies the root's array to every rank.
  /// Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument.
  void broadcast(void* data, std::int64_t count, DType type, int root = 0, Stream stream = nullptr);
  /// Reduces an array over the ranks, in place. Every rank gets the same bits.
  /// Collective; waits for the ranks, unless NCCL queues it;
  /// fails on all: invalid_argument, unsupported.
  void allreduce(void* data, std::int64_t count, DType type, Op op = Op::sum,
                 Stream stream = nullptr);
  /// `all` takes `count` elements from each rank; `mine` may be this rank's part of it.
  /// Collective;
  /// waits for the ranks, unless NCCL queues it, and the stream if only one array is on a GPU;
  /// fails on all: invalid_argument.
  void allgather(const void* mine, void* all, std::int64_t count, DType type,
                 Stream stream = nullptr);
  /// `data` holds a part for each rank, back to back, and rank `r`'s has `counts[r]` elements. Each
  /// part is reduced over the ranks into its own rank's copy; the rest is unchanged.
  /// Collective; waits for the ranks, unless NCCL queues it;
  /// fails on all: invalid_argument, unsupported.
  void reduce_scatter(void* data, const Counts& counts, DType type, Op op = Op::sum,
                      Stream stream = nullptr);
  /// An all-gather of uneven parts: with `data` cut as for `reduce_scatter`, every rank gets each
  /// part from its own rank.
  /// Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument.
  void allgatherv(void* data, const Counts& counts, DType type, Stream stream = nullptr);
  /// Sends `send_counts[r]` elements to each rank `r`, and receives `receive_counts[r]` from it.
  /// The parts lie back to back, and the two arrays must not overlap. The ranks compare their
  /// counts first.
  /// Collective; waits for the ranks; fails on all: invalid_argument, mismatch.
  void alltoall(const void* sent, const Counts& send_counts, void* received,
                const Counts& receive_counts, DType type, Stream stream = nullptr);
  /// A sum of f32 or f64 arrays whose bits do not depend on which rank holds which. This rank has
  /// the `terms` arrays numbered from `first`, back to back, each `count` long.
  /// Collective; waits for the ranks, and the stream unless NCCL queues it;
  /// fails on all: invalid_argument, mismatch.
  void ordered_sum(const void* data, std::int64_t first, std::int64_t terms, void* sum,
                   std::int64_t count, DType type, Stream stream = nullptr);
  /// The mean of the ranks' values, such as each one's mean error, with weights such as its number
  /// of samples. A value of weight 0 is ignored; if all are, it is NaN.
  /// Collective; waits for the ranks; fails on all: invalid_argument.
  double mean(double value, double weight = 1);
  /// Returns once every rank has called it.
  /// Collective; waits for the ranks; fails on all: mismatch.
  void barrier();

  /// `broadcast` for elements of type `T`.
  /// Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument.
  template <class T>
  void broadcast(T* data, std::int64_t count, int root = 0, Stream stream = nullptr) {
    broadcast(data, count, dtype_of<T>(), root, stream);
  }
  /// `allreduce` for elements of type `T`.
  /// Collective; waits for the ranks, unless NCCL queues it;
  /// fails on all: invalid_argument, unsupported.
  template <class T>
  void allreduce(T* data, std::int64_t count, Op op = Op::sum, Stream stream = nullptr) {
    allreduce(data, count, dtype_of<T>(), op, stream);
  }
  /// `allgather` for elements of type `T`.
  /// Collective;
  /// waits for the ranks, unless NCCL queues it, and the stream if only one array is on a GPU;
  /// fails on all: invalid_argument.
  template <class T>
  void allgather(const T* mine, T* all, std::int64_t count, Stream stream = nullptr) {
    allgather(mine, all, count, dtype_of<T>(), stream);
  }
  /// `reduce_scatter` for elements of type `T`.
  /// Collective; waits for the ranks, unless NCCL queues it;
  /// fails on all: invalid_argument, unsupported.
  template <class T>
  void reduce_scatter(T* data, const Counts& counts, Op op = Op::sum, Stream stream = nullptr) {
    reduce_scatter(data, counts, dtype_of<T>(), op, stream);
  }
  /// `allgatherv` for elements of type `T`.
  /// Collective; waits for the ranks, unless NCCL queues it; fails on all: invalid_argument.
  template <class T>
  void allgatherv(T* data, const Counts& counts, Stream stream = nullptr) {
    allgatherv(data, counts, dtype_of<T>(), stream);
  }
  /// `alltoall` for elements of type `T`.
  /// Collective; waits for the ranks; fails on all: invalid_argument, mismatch.
  template <class T>
  void alltoall(const T* sent, const Counts& send_counts, T* received, const Counts& receive_counts,
                Stream stream = nullptr) {
    alltoall(sent, send_counts, received, receive_counts, dtype_of<T>(), stream);
  }
  /// `ordered_sum` for elements of type `T`.
  /// Collective; waits for the ranks, and the stream unless NCCL queues it;
  /// fails on all: invalid_argument, mismatch.
  template <class T>
  void ordered_sum(const T* data, std::int64_t first, std::int64_t terms, T* sum,
                   std::int64_t count, Stream stream = nullptr) {
    ordered_sum(data, first, terms, sum, count, dtype_of<T>(), stream);
  }

  /// Waits until this rank's collectives are done and checked. Call it before CUDA-aware MPI.
  /// Local; waits for the ranks to complete this rank's collectives;
  /// fails here: mismatch, timeout, peer_failed.
  void wait();
  /// Copies between any two kinds of memory, in order on `stream`, and waits for the copy.
  /// Local; waits for the stream; fails here: invalid_argument.
  void copy(void* to, const void* from, std::int64_t bytes, Stream stream = nullptr);
  /// Gives up: the other ranks throw `reason` from their current or next collective.
  /// Local; no wait; no errors.
  void fail(const std::string& reason) noexcept;

  /// Allows this process a context on another GPU, for snapshots and for the audit.
  /// Local; no wait; fails here: invalid_argument.
  void declare_gpu(int gpu);
  /// Names this process's contexts on GPUs neither bound nor declared. Empty when there are none.
  /// Local; no wait; fails here: device.
  [[nodiscard]] std::string audit() const;
  /// The GPUs that this process sees. Opens no context. Empty on a CPU team.
  /// Local; no wait; fails here: device.
  [[nodiscard]] std::vector<GpuInfo> gpus() const;
  /// Free memory on the bound device. Local; no wait; fails here: device.
  [[nodiscard]] std::int64_t free_bytes() const;
  /// The memory that the library holds on this rank, by its purpose. Local; no wait; no errors.
  [[nodiscard]] std::vector<MemoryUse> memory() const;
  /// This rank's totals since the team was made. Local; no wait; no errors.
  [[nodiscard]] Counters counters() const;
  /// The rank with the most `Counters::compute_seconds`.
  /// Collective, between steps; waits for the ranks; fails on all: mismatch.
  int slowest_rank();

 private:
  friend struct detail::Access;
  Team(MPI_Comm comm, detail::Sized<TeamOptions> options);
  std::shared_ptr<detail::TeamState> state_;
};

/// Extends the team's deadline while it lives, as for a long evaluation on one rank.
/// Collective at both ends: its destructor waits for every rank, under the longer deadline.
class LOCKSTEP_API Patience {
 public:
  /// Extends the deadline to `seconds`.
  /// Collective, between steps; waits for the ranks; fails on all: invalid_argument.
  Patience(Team& team, double seconds);
  /// Meets the other ranks under the longer deadline, and restores the usual one.
  /// Collective, between steps; waits for the ranks and the stream; fails on all: mismatch;
  /// fails here: invalid_state.
  ~Patience();
  Patience(const Patience&) = delete;
  Patience& operator=(const Patience&) = delete;

 private:
  class Scope;
  std::unique_ptr<Scope> scope_;
};

}  // namespace lockstep
