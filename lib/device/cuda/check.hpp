#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace lockstep::detail::inline device {

/// Throws unless `status` is cudaSuccess. It takes the error off the thread, where the host
/// program's next `cudaGetLastError` would find it.
void check_cuda(cudaError_t status, std::string_view call);

}  // namespace lockstep::detail::inline device
