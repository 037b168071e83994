#include <cuda_runtime.h>

#include <cuda/std/chrono>
#include <stdexcept>

#include "support/gpu.hpp"

namespace lockstep::test::gpu {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

OwnedStream create_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, flags));
  return {stream, cudaStreamDestroy};
}

__global__ void add_scaled_kernel(float* gradient, std::int64_t count, float amount,
                                  const float* scale) {
  for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x) gradient[i] += amount * *scale;
}

__global__ void spin_kernel(const volatile int* released, double seconds) {
  using Clock = cuda::std::chrono::system_clock;
  const auto start = Clock::now();
  while (*released == 0 && Clock::now() - start < cuda::std::chrono::duration<double>(seconds)) {
    __nanosleep(10'000);
  }
}

}  // namespace

std::shared_ptr<void> allocate(std::int64_t bytes) {
  void* memory = nullptr;
  // NCCL reads whole words, which compute-sanitizer would report at the end of an odd size.
  check(cudaMalloc(&memory, (bytes + 15) / 16 * 16));
  return {memory, cudaFree};
}

std::shared_ptr<void> allocate_managed(std::int64_t bytes) {
  void* memory = nullptr;
  check(cudaMallocManaged(&memory, bytes));
  return {memory, cudaFree};
}

std::shared_ptr<void> allocate_pinned(std::int64_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes));
  return {memory, cudaFreeHost};
}

void select(int device) { check(cudaSetDevice(device)); }
OwnedStream make_stream() { return create_stream(cudaStreamNonBlocking); }
OwnedStream make_blocking_stream() { return create_stream(cudaStreamDefault); }
void synchronize(Stream stream) { check(cudaStreamSynchronize(stream)); }

bool is_idle(Stream stream) {
  const cudaError_t status = cudaStreamQuery(stream);
  if (status != cudaErrorNotReady) check(status);
  return status == cudaSuccess;
}

void add_scaled(float* gradient, std::int64_t count, float amount, const float* scale,
                Stream stream) {
  add_scaled_kernel<<<1, 256, 0, stream>>>(gradient, count, amount, scale);
  check(cudaGetLastError());
}

std::function<void()> capture(Stream stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  try {
    enqueue();
  } catch (...) {
    // Left open, the capture would fail every later test too.
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph));
  const std::shared_ptr<CUgraph_st> recorded(graph, cudaGraphDestroy);
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, graph, 0));
  const std::shared_ptr<CUgraphExec_st> owned(instance, cudaGraphExecDestroy);
  return [owned, stream] { check(cudaGraphLaunch(owned.get(), stream)); };
}

std::shared_ptr<void> spin(Stream stream, double seconds) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, add_scaled_kernel));
  const std::shared_ptr<void> flag = allocate_pinned(sizeof(int));
  auto* released = static_cast<volatile int*>(flag.get());
  *released = 0;
  spin_kernel<<<1, 1, 0, stream>>>(released, seconds);
  check(cudaGetLastError());
  return {flag.get(), [flag, released, stream](void*) {
            *released = 1;
            cudaStreamSynchronize(stream);
          }};
}

}  // namespace lockstep::test::gpu
