// Devices, streams, element types and errors, between libtorch's terms and Lockstep's.
#pragma once

#include <lockstep/error.hpp>
#include <lockstep/team.hpp>

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdio>
#include <string>
#include <utility>

// Only a CUDA build of libtorch has the first of these.
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)
#include <c10/cuda/CUDAStream.h>

namespace lockstep::detail {
inline Stream cuda_stream(c10::Stream stream) { return c10::cuda::CUDAStream(stream).stream(); }
}  // namespace lockstep::detail

#else

namespace lockstep::detail {
inline Stream cuda_stream(c10::Stream /*stream*/) {
  throw Error(ErrorCode::unsupported,
              "the team is on a GPU, but this program was compiled without the headers of CUDA or "
              "of a CUDA build of libtorch. Add them, or set LOCKSTEP_DEVICE=cpu");
}
}  // namespace lockstep::detail

#endif

namespace lockstep {

/// The device that this rank is bound to. Local; no wait; no errors.
inline at::Device torch_device(const Team& team) {
  if (team.device() == DeviceKind::cpu) return at::kCPU;
  return {at::kCUDA, static_cast<at::DeviceIndex>(team.gpu())};
}

namespace detail {

inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline Stream native_stream(c10::Stream stream) {
  return stream.device().is_cuda() ? cuda_stream(stream) : nullptr;
}

/// The type of an element, or of either half of a complex one.
inline DType element_type(const std::string& name, const at::Tensor& tensor) {
  switch (c10::toRealValueType(tensor.scalar_type())) {
    case at::kHalf:
      return f16;
    case at::kBFloat16:
      return bf16;
    case at::kFloat:
      return f32;
    case at::kDouble:
      return f64;
    case at::kBool:
    case at::kByte:
      return u8;
    case at::kChar:
      return i8;
    case at::kShort:
      return i16;
    case at::kInt:
      return i32;
    case at::kLong:
      return i64;
    default:
      throw Error(ErrorCode::unsupported, c10::str('"', name, "\" has type ", tensor.scalar_type(),
                                                   ", which cannot be replicated"));
  }
}

/// A row-major view of memory that the library owns.
inline at::Tensor view_of(void* data, at::IntArrayRef sizes, const at::TensorOptions& options) {
  return c10::multiply_integers(sizes) == 0 ? at::empty(sizes, options)
                                            : at::from_blob(data, sizes, options);
}

/// Collective.
inline std::string broadcast_text(Team& team, std::string text, int root) {
  auto length = static_cast<std::int64_t>(text.size());
  team.broadcast(&length, 1, root);
  text.resize(static_cast<std::size_t>(length));
  team.broadcast(text.data(), length, u8, root);
  return text;
}

/// Writes a warning as the library does, unless `given` says that it has been written before.
inline void warn_once(bool& given, const char* message) {
  if (!std::exchange(given, true)) std::fprintf(stderr, "lockstep: %s\n", message);
}

/// The exception being handled, which may be libtorch's, as an `Error`.
inline Error handled_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const c10::OutOfMemoryError& error) {
    return {ErrorCode::out_of_memory, error.what_without_backtrace()};
  } catch (const c10::Error& error) {
    return {ErrorCode::invalid_argument, error.what_without_backtrace()};
  } catch (const std::bad_alloc&) {
    return {ErrorCode::out_of_memory, "out of host memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::internal, error.what()};
  }
}

/// Collective. Runs `action`, and throws on every rank if it throws on any.
template <class Action>
void on_all_or_none(Team& team, Action action) {
  int culprit = team.size();
  ErrorCode code = ErrorCode::internal;
  std::string message;
  try {
    action();
  } catch (const std::exception&) {
    const Error error = handled_error();
    culprit = team.rank();
    code = error.code();
    message = c10::str("on rank ", culprit, " (", team.host(), "), ", error.message());
  }
  team.allreduce(&culprit, 1, Op::min);
  if (culprit == team.size()) return;
  team.broadcast(&code, 1, i32, culprit);
  throw Error(code, broadcast_text(team, message, culprit));
}

}  // namespace detail
}  // namespace lockstep
