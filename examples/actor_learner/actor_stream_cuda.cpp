#include <cuda_runtime.h>

#include <stdexcept>

#include "actor_stream.hpp"

namespace actor_learner {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

ActorStream::ActorStream(int gpu, std::int64_t bytes) {
  const auto size = static_cast<std::size_t>(bytes);
  if (gpu < 0) {
    memory_ = std::make_shared<std::byte[]>(size);
    return;
  }
  // A new thread starts on GPU 0, where any other call would open a context.
  check(cudaSetDevice(gpu));
  void* memory = nullptr;
  check(cudaMallocHost(&memory, size));
  memory_.reset(memory, cudaFreeHost);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  stream_.reset(stream, cudaStreamDestroy);
}

void ActorStream::wait() const {
  if (stream_) check(cudaStreamSynchronize(stream_.get()));
}

}  // namespace actor_learner
