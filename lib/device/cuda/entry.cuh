// Turns a kernel's struct into a CUDA entry point. device/kernel.hpp includes it under nvcc.
#pragma once

#include <algorithm>
#include <vector>

#include "device/cuda/thread_group.cuh"

namespace lockstep::detail::inline device {

/// A multiprocessor of the T4 holds 1,024 threads, and one of any later GPU at least 1,536.
#if __CUDA_ARCH__ == 750
inline constexpr int most_occupancy = 1024 / threads_a_block;
#else
inline constexpr int most_occupancy = 1536 / threads_a_block;
#endif

/// Caps the registers, so that enough loads are in flight to use all of the memory's bandwidth.
template <class K>
inline constexpr int occupancy_of = 4;
template <class K>
  requires requires { K::occupancy; }
inline constexpr int occupancy_of<K> = std::min(K::occupancy, most_occupancy);

template <class K>
__global__ __launch_bounds__(threads_a_block,
                             occupancy_of<K>) void run_on_gpu(const __grid_constant__ K kernel) {
  constexpr int spread = spread_of<K>;
  const CudaThreadGroup threads((blockIdx.x % spread * threads_a_block) + threadIdx.x,
                                spread * threads_a_block);
  if constexpr (requires { kernel.blocks; }) {
    // A job can load no data until it has read its block, so each prefetches a later job's block.
    constexpr int distance = 128;
    const auto* const ahead =
        reinterpret_cast<const char*>(kernel.blocks + (blockIdx.x / spread) + distance);
    if (blockIdx.x % spread == 0 && threadIdx.x < 2)
      asm("prefetch.global.L2 [%0];" ::"l"(ahead + (threadIdx.x * (sizeof *kernel.blocks - 1))));
  }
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

struct AddGpuEntry {
  template <class K>
  void operator()() const {
    add_gpu_entry<K>();
  }
};

}  // namespace lockstep::detail::inline device
