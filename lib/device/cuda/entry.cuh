// Turns a kernel's struct into a CUDA entry point. device/kernel.hpp includes it under nvcc.
#pragma once

#include <vector>

#include "device/cuda/thread_group.cuh"

namespace lockstep::detail::inline device {

/// Caps the registers, so that enough loads are in flight to use all of the memory's bandwidth.
inline constexpr int blocks_a_processor = 4;

template <class K>
__global__ __launch_bounds__(threads_a_block,
                             blocks_a_processor) void run_on_gpu(const __grid_constant__ K kernel) {
  constexpr int spread = spread_of<K>;
  const CudaThreadGroup threads((blockIdx.x % spread * threads_a_block) + threadIdx.x,
                                spread * threads_a_block);
  kernel(threads, blockIdx.x / spread);
}

/// Every kernel of the library, for a device to load when it is opened.
inline std::vector<const void*>& gpu_entries() {
  static std::vector<const void*> entries;
  return entries;
}

template <class K>
bool add_gpu_entry() {
  gpu_entry<K> = gpu_entries().emplace_back(reinterpret_cast<const void*>(run_on_gpu<K>));
  return true;
}

}  // namespace lockstep::detail::inline device
