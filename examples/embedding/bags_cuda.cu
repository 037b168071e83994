#include <cub/block/block_reduce.cuh>
#include <stdexcept>

#include "bags.hpp"

namespace embedding {
namespace {

constexpr int threads = 1024;

/// One block, so that the loss is summed in a fixed order.
__global__ void __launch_bounds__(threads) backward_kernel(Bags bags) {
  double loss = 0;
  for (std::int64_t i = threadIdx.x; i < bags.samples * width; i += threads) {
    loss += bags.backward(i);
  }
  loss = cub::BlockReduce<double, threads>().Sum(loss);
  if (threadIdx.x == 0) *bags.loss += loss;
}

}  // namespace

void backward_on_gpu(const Bags& bags) {
  backward_kernel<<<1, threads>>>(bags);
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace embedding
