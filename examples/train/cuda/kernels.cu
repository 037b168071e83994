#include "kernels.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <climits>

namespace train::kernels {
namespace {

constexpr int warp = 32;
constexpr int block = 256;

/// Fits well within the 4 KiB that a kernel's arguments may take.
struct Indices {
  static constexpr int capacity = 512;
  std::int32_t of[capacity];
};

/// Calls `launch` with a null pointer to the type's CUDA counterpart.
template <class Function>
void with_type(lockstep::DType type, Function launch) {
  if (type == lockstep::bf16) return launch(static_cast<__nv_bfloat16*>(nullptr));
  if (type == lockstep::f16) return launch(static_cast<__half*>(nullptr));
  launch(static_cast<float*>(nullptr));
}

unsigned blocks_for(std::int64_t items, int per_block) {
  return static_cast<unsigned>((items + per_block - 1) / per_block);
}

/// Combines a warp's values, and gives every lane the result.
template <class T, class Combine>
__device__ T across_warp(T value, Combine combine) {
  for (int distance = warp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

template <class T>
__device__ T warp_sum(T value) {
  return across_warp(value, [](T a, T b) { return a + b; });
}

/// A block a sample.
template <class T>
__global__ void gather_kernel(Source from, const __grid_constant__ Indices samples, T* inputs,
                              std::int32_t* labels) {
  const std::int64_t sample = samples.of[blockIdx.x];
  T* row = inputs + blockIdx.x * from.features;
  for (std::int64_t i = threadIdx.x; i < from.features; i += block) {
    const std::int64_t at = sample * from.features + i;
    row[i] = T(from.bytes != nullptr ? from.bytes[at] / 255.0F : from.floats[at]);
  }
  if (threadIdx.x == 0) labels[blockIdx.x] = from.labels[sample];
}

/// A block a row. It lets a NaN through, so that the step is skipped.
template <class T>
__global__ void rectify_kernel(T* x, const T* bias, int width) {
  T* row = x + std::int64_t{blockIdx.x} * width;
  for (int i = threadIdx.x; i < width; i += block) {
    const float sum = float(row[i]) + float(bias[i]);
    row[i] = T(sum < 0 ? 0.0F : sum);
  }
}

/// A warp a row.
template <class T>
__global__ void softmax_kernel(const float* logits, const T* bias, const std::int32_t* labels,
                               const float* scale, int classes, T* delta, RowScore* scores) {
  const std::int64_t row = blockIdx.x;
  const int lane = threadIdx.x;
  const int label = labels[row];
  const auto logit = [&](int c) { return logits[row * classes + c] + float(bias[c]); };

  float top = -INFINITY;
  for (int c = lane; c < classes; c += warp) top = fmaxf(top, logit(c));
  top = across_warp(top, [](float a, float b) { return fmaxf(a, b); });

  float total = 0;
  int guess = INT_MAX;
  for (int c = lane; c < classes; c += warp) {
    total += expf(logit(c) - top);
    if (logit(c) == top && c < guess) guess = c;
  }
  total = warp_sum(total);
  guess = across_warp(guess, [](int a, int b) { return a < b ? a : b; });

  for (int c = lane; c < classes; c += warp) {
    delta[row * classes + c] = T((expf(logit(c) - top) / total - (c == label ? 1 : 0)) * *scale);
  }
  if (lane == 0) scores[row] = {logf(total) + (top - logit(label)), guess == label ? 1 : 0};
}

/// A square block of warps adds up `warp` columns of `element(index)`, each warp taking its rows.
template <class Element>
__device__ void add_columns(int rows, int width, float* sums, Element element) {
  __shared__ float partial[warp][warp + 1];
  const int first_column = blockIdx.x * warp;
  const int column = first_column + threadIdx.x;
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (std::int64_t row = threadIdx.y; row < rows; row += warp) {
      sum += element(row * width + column);
    }
  }
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();

  const int finished_column = first_column + threadIdx.y;
  sum = warp_sum(partial[threadIdx.x][threadIdx.y]);
  if (threadIdx.x == 0 && finished_column < width) sums[finished_column] += sum;
}

/// One block more than the columns need adds up the losses, which saves a launch.
template <class T>
__global__ void __launch_bounds__(warp* warp)
    output_bias_kernel(const T* delta, const RowScore* scores, int rows, int width, float* gradient,
                       double* loss) {
  if (blockIdx.x + 1 < gridDim.x) {
    add_columns(rows, width, gradient, [=](std::int64_t at) { return float(delta[at]); });
  } else if (threadIdx.y == 0) {
    double sum = 0;
    for (int row = threadIdx.x; row < rows; row += warp) sum += scores[row].loss;
    sum = warp_sum(sum);
    if (threadIdx.x == 0) *loss += sum;
  }
}

template <class T>
__global__ void __launch_bounds__(warp* warp)
    hidden_bias_kernel(T* __restrict__ delta, const T* __restrict__ activation, int rows, int width,
                       float* gradient) {
  add_columns(rows, width, gradient, [=](std::int64_t at) {
    const float incoming = float(delta[at]);
    const float masked = float(activation[at]) <= 0 ? 0.0F : incoming;
    delta[at] = T(masked);
    return masked;
  });
}

}  // namespace

void gather(Launch on, const Source& from, std::span<const std::int64_t> samples, void* inputs,
            std::int32_t* labels) {
  Indices indices{};
  for (std::size_t first = 0; first < samples.size(); first += Indices::capacity) {
    const auto rows = std::min<std::size_t>(samples.size() - first, Indices::capacity);
    std::copy_n(samples.begin() + first, rows, indices.of);
    with_type(on.type, [&]<class T>(T*) {
      gather_kernel<<<rows, block, 0, on.stream>>>(
          from, indices, static_cast<T*>(inputs) + first * from.features, labels + first);
    });
  }
}

void add_bias_and_rectify(Launch on, void* x, const void* bias, int rows, int width) {
  with_type(on.type, [&]<class T>(T*) {
    rectify_kernel<<<rows, block, 0, on.stream>>>(static_cast<T*>(x), static_cast<const T*>(bias),
                                                  width);
  });
}

void softmax(Launch on, const float* logits, const void* bias, const std::int32_t* labels,
             const float* scale, int rows, int classes, void* delta, RowScore* scores) {
  with_type(on.type, [&]<class T>(T*) {
    softmax_kernel<<<rows, warp, 0, on.stream>>>(logits, static_cast<const T*>(bias), labels, scale,
                                                 classes, static_cast<T*>(delta), scores);
  });
}

void output_bias_gradient(Launch on, const void* delta, const RowScore* scores, int rows, int width,
                          float* gradient, double* loss) {
  with_type(on.type, [&]<class T>(T*) {
    output_bias_kernel<<<blocks_for(width, warp) + 1, dim3(warp, warp), 0, on.stream>>>(
        static_cast<const T*>(delta), scores, rows, width, gradient, loss);
  });
}

void hidden_bias_gradient(Launch on, void* delta, const void* activation, int rows, int width,
                          float* gradient) {
  with_type(on.type, [&]<class T>(T*) {
    hidden_bias_kernel<<<blocks_for(width, warp), dim3(warp, warp), 0, on.stream>>>(
        static_cast<T*>(delta), static_cast<const T*>(activation), rows, width, gradient);
  });
}

}  // namespace train::kernels
