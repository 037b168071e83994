// The 16-bit floating-point types, for code that is compiled for both the host and the GPU.
#pragma once

#include <lockstep/types.hpp>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_DEVICE
#endif

namespace lockstep::detail::inline device {

#ifdef __CUDACC__

using Half = __half;
using BFloat = __nv_bfloat16;

#else

// Stand-ins for CUDA's types, which round as they do: to nearest, ties to even. They select instead
// of branching, so that loops over them vectorise.

class Half {
 public:
  Half() = default;
  explicit Half(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = word & 0x7fff'ffffU;
    const std::uint32_t normal = (magnitude - rebias + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    // Floats from 0.5 to 1 are spaced as subnormal halves are, so the addition does the rounding.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t clamped = normal < infinity ? normal : infinity;
    const std::uint32_t number = magnitude < rebias + (1U << 23) ? subnormal : clamped;
    bits_ = static_cast<std::uint16_t>(((word >> 16) & 0x8000U) |
                                       (magnitude > 0x7f80'0000U ? quiet_nan : number));
  }
  explicit operator float() const {
    const std::uint32_t magnitude = bits_ & 0x7fffU;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const std::uint32_t normal = (magnitude << 13) + (magnitude < infinity ? rebias : 2 * rebias);
    return std::bit_cast<float>((bits_ & 0x8000U) << 16 |
                                (magnitude < 0x400U ? subnormal : normal));
  }

 private:
  static constexpr std::uint32_t rebias = (127U - 15U) << 23;
  static constexpr std::uint32_t infinity = 0x7c00U;
  static constexpr std::uint32_t quiet_nan = 0x7e00U;
  std::uint16_t bits_;
};

class BFloat {
 public:
  BFloat() = default;
  explicit BFloat(float value) {
    const auto word = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = word + 0x7fffU + ((word >> 16) & 1U);
    const bool is_nan = (word & 0x7fff'ffffU) > 0x7f80'0000U;
    bits_ = static_cast<std::uint16_t>((is_nan ? 0x7fc0'0000U : rounded) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16); }

 private:
  std::uint16_t bits_;
};

#endif

/// The type in which values of type T are summed and updated.
template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <class T>
LOCKSTEP_HOST_DEVICE Wide<T> widen(const T& value) {
  return static_cast<Wide<T>>(value);
}

/// The C++ type of a floating-point `DType`. A template of kernels takes the `DType`, because the
/// host's compiler and nvcc must give each kernel the same name, and their 16-bit types differ.
template <DType Type>
using Float =
    std::tuple_element_t<static_cast<std::size_t>(Type), std::tuple<Half, BFloat, float, double>>;

/// Calls `action.operator()<T>()` with the C++ type of a floating-point `type`.
template <class Action>
LOCKSTEP_HOST_DEVICE void with_float_type(DType type, Action action) {
  if (type == DType::f32) return action.template operator()<float>();
  if (type == DType::f64) return action.template operator()<double>();
  if (type == DType::f16) return action.template operator()<Half>();
  action.template operator()<BFloat>();
}

/// The same for the type in which `type` is summed.
template <class Action>
LOCKSTEP_HOST_DEVICE void with_wide_type(DType type, Action action) {
  if (type == DType::f64) return action.template operator()<double>();
  action.template operator()<float>();
}

/// Untyped memory as an array of T.
template <class T>
LOCKSTEP_HOST_DEVICE T* as(void* data) {
  return static_cast<T*>(data);
}
template <class T>
LOCKSTEP_HOST_DEVICE const T* as_const(const void* data) {
  return static_cast<const T*>(data);
}

/// An array whose elements a pass sets without reading them.
template <class T>
struct WriteOnly {
  LOCKSTEP_HOST_DEVICE T& operator[](std::int64_t i) const { return data[i]; }
  LOCKSTEP_HOST_DEVICE WriteOnly operator+(std::int64_t i) const { return {data + i}; }

  T* data;
};
template <class T>
LOCKSTEP_HOST_DEVICE WriteOnly<T> write_only(void* data) {
  return {as<T>(data)};
}

}  // namespace lockstep::detail::inline device
