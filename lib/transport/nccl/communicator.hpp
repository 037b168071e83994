#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <lockstep/types.hpp>
#include <shared_mutex>
#include <string>

namespace lockstep::detail {

/// An NCCL communicator that any thread may abort. It refers to nothing else of the team's, so a
/// thread that is stuck inside NCCL can keep it alive after the team has gone.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(int gpu, int rank, int size) : gpu_(gpu), rank_(rank), size_(size) {}

  /// Blocks until all ranks are connected and each kind of collective has run once: NCCL connects
  /// and loads kernels at first use, which waits for the whole GPU. Selects the GPU on its thread.
  void connect(const ncclUniqueId& id);
  /// Makes calls into NCCL, with the GPU current, and waits while NCCL says they are in progress.
  void call(const char* name, const std::function<ncclResult_t(ncclComm_t)>& calls);
  /// Launches what `add` gives for the indices from `first` to `last` as one group.
  void group(const char* name, std::size_t first, std::size_t last,
             const std::function<ncclResult_t(ncclComm_t, std::size_t)>& add);

  [[nodiscard]] std::string background_error();
  [[nodiscard]] bool ended() const { return ended_; }
  /// The orderly end. It waits for the GPU, and for graphs that captured a collective to go.
  void close();
  /// Takes bounded time, even if NCCL's abort does not.
  void abort() noexcept;

 private:
  void warm_up();
  void wait_for(cudaStream_t stream);

  const int gpu_, rank_, size_;
  /// Shared by calls. An abort frees the communicator, so it first gives them a moment to leave.
  std::shared_timed_mutex in_use_;
  std::atomic<ncclComm_t> comm_ = nullptr;
  std::atomic<bool> ended_ = false;
};

/// Throws unless `status` is a success. `comm` may be null.
void check_nccl(ncclResult_t status, const char* name, ncclComm_t comm = nullptr);

}  // namespace lockstep::detail
