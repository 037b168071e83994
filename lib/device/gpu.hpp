// The way into the CUDA backend. A build without CUDA links no_cuda.cpp instead, and sees no GPU.
#pragma once

#include "device/device.hpp"

namespace lockstep::detail::inline device {

/// Opens no context. Empty without a driver or a GPU; throws if a driver is there but unusable.
std::vector<GpuInfo> find_gpus();

/// Opens this GPU's context, and leaves it current on the calling thread.
std::unique_ptr<Device> open_gpu(int index);

/// The runtime's and the driver's; empty in a build without CUDA.
std::string cuda_version();

}  // namespace lockstep::detail::inline device
