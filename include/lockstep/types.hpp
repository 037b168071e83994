#pragma once

#include <lockstep/export.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

struct CUstream_st;

namespace lockstep {

/// The same type as `cudaStream_t`. Null is the default stream. CPU teams ignore it.
using Stream = CUstream_st*;

/// Extents, slowest first. Empty for a scalar.
using Shape = std::vector<std::int64_t>;

/// The type of an array's elements.
enum class DType : int { f16, bf16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64 };

inline constexpr DType f16 = DType::f16, bf16 = DType::bf16, f32 = DType::f32, f64 = DType::f64,
                       i8 = DType::i8, u8 = DType::u8, i16 = DType::i16, u16 = DType::u16,
                       i32 = DType::i32, u32 = DType::u32, i64 = DType::i64, u64 = DType::u64;

/// Bytes in one element. Local; no wait; fails here: invalid_argument.
LOCKSTEP_API std::int64_t size_of(DType type);
/// "f32", "u8" and so on. Local; no wait; fails here: invalid_argument.
LOCKSTEP_API const char* name_of(DType type);

/// The `DType` of a built-in arithmetic type. Local; no wait; no errors.
template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "pass a void* and a DType instead");
  constexpr bool is_signed = std::is_signed_v<T>;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? f32 : f64;
  if (sizeof(T) == 1) return is_signed ? i8 : u8;
  if (sizeof(T) == 2) return is_signed ? i16 : u16;
  if (sizeof(T) == 4) return is_signed ? i32 : u32;
  return is_signed ? i64 : u64;
}

/// A micro-batch: the part of a global batch that one forward and backward pass covers.
/// A `Sampler` fills in every field. A caller without one sets the first three.
struct Grain {
  std::int64_t index = 0;  ///< Its place among the grains of the global batch, from 0.
  double weight = 1;       ///< Usually its number of samples.
  bool last = true;        ///< Whether it is this rank's last grain of the step.
  std::uint64_t seed = 0;  ///< For dropout and noise; depends on the step and `index` alone.
  const std::int64_t* samples = nullptr;  ///< Indices into the data set, in host memory.
  std::int64_t count = 0;                 ///< The length of `samples`.
};

namespace detail {

inline namespace base {
class Saveable;
}
struct Access;

/// An options aggregate with the size that the caller's headers gave it. Fields are only ever
/// appended, so the library gives its defaults to those that the caller has never heard of.
template <class Options>
struct Sized {
  /// Not an aggregate, so that a caller's `{}` can only mean the options themselves.
  Sized(const Options* given, std::size_t given_bytes) : options(given), bytes(given_bytes) {}

  const Options* options;
  std::size_t bytes;
};

template <class Options>
Sized<Options> sized(const Options& options) {
  return {&options, sizeof(Options)};
}

}  // namespace detail

/// What `Checkpoints::track` accepts: a `Replica`, `Optimizer`, `Lbfgs`, `Sampler`, `Reservoir` or
/// `Statistics`. Move-only.
class Trackable {
 public:
  Trackable(const Trackable&) = delete;
  Trackable& operator=(const Trackable&) = delete;

 protected:
  explicit Trackable(std::shared_ptr<detail::Saveable> state) : state_(std::move(state)) {}
  Trackable(Trackable&&) noexcept = default;
  Trackable& operator=(Trackable&&) noexcept = default;
  ~Trackable() = default;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Saveable> state_;
};

}  // namespace lockstep
