// Contexts, through the driver. The runtime's `cudaSetDevice` cannot say "no device", so restoring
// a thread's device with it would open GPU 0.
#pragma once

#include "device/device.hpp"

struct CUctx_st;

namespace lockstep::detail::inline device {

/// Whether this process has opened the GPU's primary context. Opens none.
bool has_context(int gpu);

/// A share in a GPU's primary context, which it opens if need be.
class Context {
 public:
  explicit Context(int gpu);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// Makes it current, and afterwards leaves the thread as it was.
  [[nodiscard]] DeviceScope enter() const;

 private:
  int device_ = 0;
  CUctx_st* context_ = nullptr;
};

}  // namespace lockstep::detail::inline device
