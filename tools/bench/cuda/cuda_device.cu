#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../device.hpp"

namespace lockstep::bench {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed in a benchmark: ") +
                           cudaGetErrorString(status));
}

__global__ void add_kernel(float* to, const float* from, std::int64_t count) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) to[i] += from[i];
}

/// Each thread takes four elements, and up to three at the end are left out.
__global__ void accumulate_kernel(float4* to, uint2* from, std::int64_t fours) {
  const std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= fours) return;
  const uint2 halves = from[i];
  const float4 sum = to[i];
  to[i] = {sum.x + __uint_as_float(halves.x << 16), sum.y + __uint_as_float(halves.x & 0xffff0000U),
           sum.z + __uint_as_float(halves.y << 16),
           sum.w + __uint_as_float(halves.y & 0xffff0000U)};
  from[i] = {};
}

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

std::shared_ptr<CUevent_st> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event));
  return {event, cudaEventDestroy};
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int gpu) : gpu_(gpu) {}

  [[nodiscard]] Stream stream() const override { return stream_.get(); }

  std::shared_ptr<void> allocate(std::int64_t bytes) override {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    std::shared_ptr<void> owner(memory, cudaFree);
    check(cudaMemsetAsync(memory, 0, bytes, stream()));
    return owner;
  }

  void copy(void* to, const void* from, std::int64_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
  }

  void add(float* to, const float* from, std::int64_t count) override {
    constexpr int threads = 256;
    add_kernel<<<(count + threads - 1) / threads, threads, 0, stream()>>>(to, from, count);
    check(cudaGetLastError());
  }

  void accumulate(float* to, std::uint16_t* from, std::int64_t count) override {
    constexpr int threads = 256;
    accumulate_kernel<<<count / 4 / threads + 1, threads, 0, stream()>>>(
        reinterpret_cast<float4*>(to), reinterpret_cast<uint2*>(from), count / 4);
    check(cudaGetLastError());
  }

  void wait() override { check(cudaStreamSynchronize(stream())); }

  double time(const Work& work) override {
    check(cudaEventRecord(start_.get(), stream()));
    work();
    check(cudaEventRecord(stop_.get(), stream()));
    wait();
    float ms = 0;
    check(cudaEventElapsedTime(&ms, start_.get(), stop_.get()));
    return ms;
  }

  Work capture(const Work& work) override {
    check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal));
    work();
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream(), &graph));
    const std::shared_ptr<CUgraph_st> recorded(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph));
    const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
    return [owner, on = stream_] { check(cudaGraphLaunch(owner.get(), on.get())); };
  }

  [[nodiscard]] std::int64_t used_bytes() const override {
    std::size_t free = 0, total = 0;
    check(cudaSetDevice(gpu_));
    check(cudaMemGetInfo(&free, &total));
    return static_cast<std::int64_t>(total - free);
  }

 private:
  int gpu_;
  std::shared_ptr<CUstream_st> stream_ = make_stream();
  std::shared_ptr<CUevent_st> start_ = make_event(), stop_ = make_event();
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(int gpu) { return std::make_unique<CudaDevice>(gpu); }

}  // namespace lockstep::bench
