#include "network/torch/gpu.hpp"

#include <ATen/Context.h>
#include <ATen/cuda/MemPool.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

namespace lockstep::detail::inline network {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

class CudaGpu final : public TorchGpu {
 public:
  CudaGpu(c10::DeviceIndex gpu, Stream stream)
      : gpu_(gpu),
        stream_(stream != nullptr ? c10::cuda::getStreamFromExternal(stream, gpu)
                                  : c10::cuda::getDefaultCUDAStream(gpu)) {}
  ~CudaGpu() override {
    for (const c10::MempoolId_t& pool : pools_) allocator::releasePool(gpu_, pool);
  }
  CudaGpu(const CudaGpu&) = delete;
  CudaGpu& operator=(const CudaGpu&) = delete;

  [[nodiscard]] int capability() const override {
    int major = 0;
    int minor = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu_));
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu_));
    return (10 * major) + minor;
  }

  std::shared_ptr<void> enter(bool capturing) override {
    auto guard = std::make_shared<c10::cuda::CUDAStreamGuard>(stream_);
    if (!capturing) return guard;
    // The replays of one network's graphs take turns on its stream, so they can share a pool.
    const c10::MempoolId_t pool =
        pools_.empty() ? at::cuda::MemPool::graph_pool_handle() : pools_.front();
    allocator::beginAllocateToPool(gpu_, pool,
                                   [own = stream_.stream()](Stream other) { return other == own; });
    pools_.push_back(pool);
    return {nullptr, [guard, pool, gpu = gpu_](void*) { allocator::endAllocateToPool(gpu, pool); }};
  }

 private:
  c10::DeviceIndex gpu_;
  c10::cuda::CUDAStream stream_;
  std::vector<c10::MempoolId_t> pools_;  ///< The pool, once for each reference that is held to it.
};

}  // namespace

std::unique_ptr<TorchGpu> open_torch_gpu(int gpu, Stream stream) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return std::make_unique<CudaGpu>(static_cast<c10::DeviceIndex>(gpu), stream);
}

}  // namespace lockstep::detail::inline network
