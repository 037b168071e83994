// The state behind the stand-in's entry points. Its lock is never held while waiting for a stream.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <source_location>

#include "stand_in/cuda/stand_in.hpp"
#include "stand_in/cuda/stream.hpp"

namespace lockstep::stand_in {

/// Throws `status` unless `condition` holds. An entry point returns what is thrown inside it.
inline void require(bool condition, cudaError_t status) {
  if (!condition) throw cudaError_t{status};
}

/// The calling thread's contexts, as GPU numbers. The last is current.
std::vector<int>& context_stack();
/// What `cudaGetLastError` would return on the calling thread.
cudaError_t& last_error();

/// Lets the calling thread touch the memory of one GPU and of no other, or of all as a copy does.
void allow_access(int gpu);
inline constexpr int all_gpus = -1;

struct Block {
  std::int64_t bytes = 0;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int gpu = cudaInvalidDeviceId;
};

class Machine {
 public:
  explicit Machine(Setup setup) : setup(std::move(setup)) {}

  /// Refuses a GPU that this process does not see.
  void check_gpu(int gpu) const;
  /// The calling thread's GPU. A thread that has none gets GPU 0, and opens it.
  int use_gpu();
  void select(int gpu);
  void retain(int gpu);
  void release(int gpu);
  bool is_open(int gpu);

  void* allocate(std::int64_t bytes, cudaMemoryType type);
  void free(void* data, const char* call);
  /// What holds this range, which must not run past its end.
  Block block_of(const void* data, std::int64_t bytes);

  cudaStream_t create_stream(bool blocking);
  void destroy_stream(cudaStream_t stream);
  /// The stream itself, or the current GPU's default one for null.
  CUstream_st& resolve(cudaStream_t stream);
  Marker enqueue(cudaStream_t stream, std::function<void()> work);
  /// Queues work that runs on the current GPU, which must be the stream's.
  Marker launch(cudaStream_t stream, std::function<void()> kernel);
  void wait_for_stream(cudaStream_t stream, const char* call);
  void wait_for_gpu(int gpu, const char* call);

  /// Reads or changes the record, or an event, under the lock.
  template <class Function>
  auto locked(Function function) {
    const std::scoped_lock lock(mutex_);
    return function(record_);
  }

  const Setup setup;

 private:
  std::recursive_mutex mutex_;
  Record record_;
  std::array<int, gpus_on_a_host> shares_{};
  std::set<int> held_by_runtime_;
  std::map<const std::byte*, Block> blocks_;
  std::list<CUstream_st> streams_;
  std::map<int, cudaStream_t> default_streams_;
};

Machine& machine();

/// Runs the body of an entry point, and notes a failure under that entry point's name.
template <class Body>
cudaError_t entry(Body body, std::source_location caller = std::source_location::current()) {
  try {
    body();
    return cudaSuccess;
  } catch (const cudaError_t& status) {
    machine().locked([&](Record& all) { all.failed_calls.emplace_back(caller.function_name()); });
    return last_error() = status;
  }
}

}  // namespace lockstep::stand_in
