// The threads that run a kernel's job on the GPU. device/kernel.hpp has their contract.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "device/numbers.hpp"

namespace lockstep::detail::inline device {

inline constexpr int threads_a_block = 256;
inline constexpr int threads_a_warp = 32;

/// Consecutive elements that a thread moves with one instruction.
template <class T, int Width>
struct alignas(sizeof(T) * Width) Vector {
  __device__ static bool fits(const T* array) {
    return reinterpret_cast<std::uintptr_t>(array) % sizeof(Vector) == 0;
  }
  __device__ static Vector load(const T* from) {
    if constexpr (streamed) {
      const int4 bits = __ldcs(reinterpret_cast<const int4*>(from));
      Vector vector;
      memcpy(&vector, &bits, sizeof bits);
      return vector;
    } else {
      return *reinterpret_cast<const Vector*>(from);
    }
  }
  __device__ void store(T* to) const {
    if constexpr (streamed) {
      int4 bits;
      memcpy(&bits, this, sizeof bits);
      __stcs(reinterpret_cast<int4*>(to), bits);
    } else if constexpr (!std::is_const_v<T>) {
      *reinterpret_cast<Vector*>(to) = *this;
    }
  }

  /// What a pass changes is seldom read again soon, so the cache may evict it first.
  static constexpr bool streamed = !std::is_const_v<T> && sizeof(T) * Width == sizeof(int4);

  std::remove_const_t<T> lanes[Width];
};

class CudaThreadGroup {
 public:
  __device__ CudaThreadGroup(int member, int size) : member_(member), size_(size) {}

  /// A thread takes 16 bytes of the widest type at a time, whether or not the arrays are aligned.
  template <class Rule, class... T>
  __device__ void map(std::int64_t count, Rule rule, T*... arrays) const {
    constexpr int width = 16 / std::max({sizeof(T)...});
    const bool aligned = (Vector<T, width>::fits(arrays) && ...);
    for (std::int64_t i = member_ * width; i < count; i += size_ * width) {
      if (aligned && i + width <= count) {
        [&](Vector<T, width>... vectors) {
#pragma unroll
          for (int lane = 0; lane < width; ++lane) rule(vectors.lanes[lane]...);
          (vectors.store(arrays + i), ...);
        }(Vector<T, width>::load(arrays + i)...);
      } else {
#pragma unroll 1
        for (std::int64_t j = i; j < i + width && j < count; ++j) rule(arrays[j]...);
      }
    }
  }

  __device__ void each(std::int64_t count, auto action) const {
    for (std::int64_t i = member_; i < count; i += size_) action(i);
  }

  __device__ void rows(std::int64_t count, auto action) const {
    const CudaThreadGroup warp(member_ % threads_a_warp, threads_a_warp);
    for (std::int64_t i = member_ / threads_a_warp; i < count; i += size_ / threads_a_warp) {
      action(i, warp);
    }
  }

  template <class T>
  __device__ double sum(std::int64_t count, auto term, const T* array) const {
    // Several loads are in flight before the first is needed. The order of the sum is that of
    // `map`.
    constexpr int width = 16 / sizeof(T);
    constexpr int loads = 4;
    constexpr int stride = threads_a_block * width;
    using Loaded = Vector<const T, width>;
    double total = 0;
    std::int64_t done = 0;
    for (; Loaded::fits(array) && done + (loads * stride) <= count; done += loads * stride) {
      Loaded vectors[loads];
#pragma unroll
      for (int i = 0; i < loads; ++i) {
        vectors[i] = Loaded::load(array + done + (i * stride) + (member_ * width));
      }
#pragma unroll
      for (int i = 0; i < loads * width; ++i) total += term(vectors[i / width].lanes[i % width]);
    }
    map(count - done, [&](const T& value) { total += term(value); }, array + done);
    return across_block(total, [](double a, double b) { return a + b; });
  }

  template <class T>
  __device__ T reduce(std::int64_t count, T zero, auto op, auto term) const {
    T partial = zero;
    each(count, [&](std::int64_t i) { partial = op(partial, term(i)); });
    return across_block(partial, op);
  }

  [[nodiscard]] __device__ bool leads() const { return member_ == 0; }

 private:
  template <class T, class Op>
  __device__ T across_block(T partial, Op op) const {
    using Reduce = cub::BlockReduce<T, threads_a_block>;
    __shared__ typename Reduce::TempStorage storage;
    __shared__ T result;
    const T reduced = Reduce(storage).Reduce(partial, op);
    if (leads()) result = reduced;
    __syncthreads();
    return result;
  }

  int member_;
  int size_;
};

}  // namespace lockstep::detail::inline device
