// The network's kernels: all that lies between its matrix products. Matrices are row-major, and
// every sum has a fixed order.
#pragma once

#include <lockstep/types.hpp>

#include <span>

namespace train::kernels {

/// Where and in which type a kernel runs. A `void*` below points to elements of that type.
struct Launch {
  lockstep::Stream stream = nullptr;
  lockstep::DType type = lockstep::f32;
};

/// `Samples`, in device memory. One of `bytes` and `floats` is null.
struct Source {
  std::int64_t features = 0;
  const std::uint8_t* bytes = nullptr;
  const float* floats = nullptr;
  const std::int32_t* labels = nullptr;
};

struct RowScore {
  float loss;
  int correct;
};

/// Copies the chosen samples. Their indices travel as kernel arguments, so the caller may reuse
/// them at once, and no pinned buffer has to be waited for.
void gather(Launch on, const Source& from, std::span<const std::int64_t> samples, void* inputs,
            std::int32_t* labels);

/// x = max(x + bias, 0)
void add_bias_and_rectify(Launch on, void* x, const void* bias, int rows, int width);

/// Scores each row of logits + bias, and leaves the scaled gradient of its loss in `delta`.
void softmax(Launch on, const float* logits, const void* bias, const std::int32_t* labels,
             const float* scale, int rows, int classes, void* delta, RowScore* scores);

/// Adds the rows of `delta` to `gradient`, and their losses to `loss`.
void output_bias_gradient(Launch on, const void* delta, const RowScore* scores, int rows, int width,
                          float* gradient, double* loss);

/// Zeroes `delta` where the ReLU was off, and adds its rows to `gradient`.
void hidden_bias_gradient(Launch on, void* delta, const void* activation, int rows, int width,
                          float* gradient);

}  // namespace train::kernels
