#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <lockstep/types.hpp>
#include <memory>
#include <shared_mutex>
#include <string>

#include "base/blocking_calls.hpp"

namespace lockstep::detail::inline transport {

/// An NCCL communicator that any thread may abort. It refers to nothing else of the team's, so a
/// thread that is stuck inside NCCL can keep it alive after the team has gone.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(int gpu, int rank, int size) : gpu_(gpu), rank_(rank), size_(size) {}

  /// Blocks until NCCL has made its rings and trees, which it does at a collective's first use. It
  /// selects the GPU on the calling thread. Pairs of ranks are connected only when they need it.
  void connect(const ncclUniqueId& id);
  /// From now on, lists every call into NCCL there, so that the watchdog can give it a deadline.
  void list_calls_in(std::shared_ptr<BlockingCalls> calls) { blocking_calls_ = std::move(calls); }
  /// Makes calls into NCCL, with the GPU current, and waits while NCCL says they are in progress.
  void call(const char* name, const std::function<ncclResult_t(ncclComm_t)>& calls);
  /// Launches what `add` gives for the indices below `count` as one group.
  void group(const char* name, std::size_t count,
             const std::function<ncclResult_t(ncclComm_t, std::size_t)>& add);

  [[nodiscard]] std::string background_error();
  /// The orderly end. It waits for the GPU, and for graphs that captured a collective to go.
  void close();
  /// Takes bounded time, even if NCCL's abort does not.
  void abort() noexcept;

 private:
  void warm_up();
  void free_once_unused();
  void wait_for(cudaStream_t stream);

  const int gpu_, rank_, size_;
  /// Shared by calls. Whatever frees the communicator holds it alone.
  std::shared_timed_mutex in_use_;
  std::atomic<ncclComm_t> comm_ = nullptr;
  std::atomic<bool> ended_ = false;
  std::shared_ptr<BlockingCalls> blocking_calls_ = std::make_shared<BlockingCalls>();
};

/// Throws unless `status` is a success. `comm` may be null.
void check_nccl(ncclResult_t status, const char* name, ncclComm_t comm = nullptr);

}  // namespace lockstep::detail::inline transport
