#pragma once

#include <lockstep/types.hpp>

namespace lockstep::detail::inline network {

/// libtorch's side of a GPU.
class TorchGpu {
 public:
  virtual ~TorchGpu() = default;

  /// Such as 90 for compute capability 9.0.
  [[nodiscard]] virtual int capability() const = 0;
  /// Has libtorch work on the network's stream until the result is destroyed. What it allocates
  /// during a capture stays reserved for the graph, for as long as this object lives.
  [[nodiscard]] virtual std::shared_ptr<void> enter(bool capturing) = 0;
};

/// Throws if the plug-in was built without CUDA.
std::unique_ptr<TorchGpu> open_torch_gpu(int gpu, Stream stream);

}  // namespace lockstep::detail::inline network
