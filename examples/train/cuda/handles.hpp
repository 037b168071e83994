// Owners of CUDA's and cuBLAS's resources.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace train::cuda {

inline void check(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) {
    throw std::runtime_error("CUDA could not " + std::string(action) + ": " +
                             cudaGetErrorString(status));
  }
}

inline void check(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error("cuBLAS could not " + std::string(action) + ": " +
                             cublasGetStatusString(status));
  }
}

template <auto release>
struct Release {
  void operator()(auto* handle) const { release(handle); }
};

template <class T>
using Memory = std::unique_ptr<T, Release<cudaFree>>;
using Stream = std::unique_ptr<CUstream_st, Release<cudaStreamDestroy>>;
using Graph = std::unique_ptr<CUgraphExec_st, Release<cudaGraphExecDestroy>>;
using Blas = std::unique_ptr<cublasContext, Release<cublasDestroy>>;

/// Null for a `count` of 0.
template <class T>
Memory<T> allocate(std::size_t count) {
  void* data = nullptr;
  const std::size_t bytes = count * sizeof(T);
  if (bytes > 0) check(cudaMalloc(&data, bytes), "allocate " + std::to_string(bytes) + " bytes");
  return Memory<T>(static_cast<T*>(data));
}

inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Stream(stream);
}

/// Records what `work` puts on `stream`, and runs none of it.
template <class Work>
Graph capture(cudaStream_t stream, Work work) {
  // The other modes would forbid some of the calls that a checkpoint in flight makes.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a graph");
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t recorded = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &recorded);
  const std::unique_ptr<CUgraph_st, Release<cudaGraphDestroy>> owner(recorded);
  if (failure) std::rethrow_exception(failure);
  check(status, "end a graph");

  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, recorded, 0), "instantiate a graph");
  return Graph(graph);
}

}  // namespace train::cuda
