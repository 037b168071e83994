// A stand-in for CUDA and NCCL: eight GPUs in host memory, which keep a record of what is done to
// them. A program links it in their place, so a call that it lacks is a link error.
//
// Streams are threads, so work really is asynchronous. Where the CPU has protection keys, a GPU's
// memory faults when the host or another GPU's kernel touches it. Where CUDA's manual leaves room,
// the stand-in takes the unkind reading: every call that may open a context or wait does so.
// Kernels are the library's host versions, and a graph can hold the work of only one stream.
// nccl.cpp lists the hazards of the real NCCL that it shares.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

namespace lockstep::stand_in {

inline constexpr int gpus_on_a_host = 8;

struct Setup {
  /// Which of the host's GPUs this process sees, as CUDA_VISIBLE_DEVICES would say.
  std::vector<int> visible = {0, 1, 2, 3, 4, 5, 6, 7};
  cudaError_t driver_status = cudaSuccess;   ///< What counting the GPUs returns.
  cudaError_t context_status = cudaSuccess;  ///< What opening one returns.
  std::int64_t bytes_per_gpu = std::int64_t{1} << 30;
  bool mig = false;  ///< Whether the GPUs are slices of one, and so have the same bus ID.
  bool peer_access_fails = false;  ///< As it can when a cgroup hides the other GPUs.
};

/// GPUs are numbered as this process sees them.
struct Record {
  std::set<int> contexts;  ///< Every GPU that has ever been opened.
  std::array<std::int64_t, gpus_on_a_host> bytes{};
  std::array<std::int64_t, gpus_on_a_host> peak_bytes{};
  int allocations = 0;  ///< Ever made, pinned ones included.
  int unreleased = 0;   ///< Allocations, streams and events that still exist.
  /// The calls that have waited for a whole GPU, or for its default stream.
  std::vector<std::string> waits;
  std::vector<std::string> failed_calls;
  /// The ranks that NCCL has connected this one to for sends or receives.
  std::set<int> peers;
  int rooted_collectives = 0;  ///< Reduces and broadcasts.
  int registrations = 0;       ///< Calls that let NCCL use memory in place.
  int leaked_groups = 0;       ///< Groups of NCCL calls that had no work for another rank.
};

/// Starts afresh, as a new process would. No other thread may be using CUDA.
void reset(const Setup& setup = {});
Record record();
/// How often the calling thread has pinned host memory.
int& pinned_by_this_thread();

/// Queues a test's own kernel on a stream of the current GPU.
void launch(cudaStream_t stream, std::function<void()> kernel);

using Graph = std::vector<std::function<void()>>;
/// Puts in `graph` what `work` gives to `stream`.
void capture(cudaStream_t stream, Graph& graph, const std::function<void()>& work);
void replay(const Graph& graph, cudaStream_t stream);

/// The calling thread's GPU, or -1 if it has never chosen or used one.
int current_gpu();
/// Whether this CPU can keep the host out of the GPUs' memory.
bool protects_memory();

}  // namespace lockstep::stand_in
