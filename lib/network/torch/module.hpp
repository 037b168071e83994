// What the two kinds of file have in common, in libtorch's terms.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "base/error.hpp"
#include "network/engine.hpp"

namespace lockstep::detail::inline network {

using Tensors = std::vector<at::Tensor>;

/// In the order of `DType`.
inline constexpr std::array scalar_types = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble,
                                            at::kChar, at::kByte,     at::kShort, at::kUInt16,
                                            at::kInt,  at::kUInt32,   at::kLong,  at::kUInt64};

inline at::ScalarType scalar_type_of(DType type) {
  return scalar_types.at(static_cast<std::size_t>(type));
}

/// Throws if the library has no such type.
DType dtype_of_tensor(const at::Tensor& tensor);

/// A view in a type of the library's: a complex number is two real ones, and a boolean a u8.
at::Tensor as_plain(const at::Tensor& tensor);

/// Seeds the generator that the device's kernels draw from.
void seed_generator(c10::Device device, std::uint64_t seed);

[[noreturn]] inline void refuse_random_adjoint() {
  fail(ErrorCode::unsupported,
       "it draws random numbers in evaluation mode, so its adjoint would not be that of forward. "
       "Give it the noise as an input.");
}

struct PassResult {
  std::vector<std::pair<int, at::Tensor>> gradients;  ///< Times the loss scale.
  Tensors arrays;  ///< The outputs, the loss, or the inputs' gradients.
};

class Module {
 public:
  virtual ~Module() = default;

  [[nodiscard]] virtual const std::vector<ModuleTensor>& tensors() const = 0;
  /// Copies the file's weights into `values`, and works on those from then on.
  virtual void move_to(const Tensors& values, const at::Tensor& loss_scale) = 0;
  /// `inputs` and `given` are the call's, on the module's device.
  virtual PassResult run(const PassCall& call, const Tensors& inputs, const Tensors& given) = 0;
};

/// `capability` is the GPU's, or 0.
std::unique_ptr<Module> open_package(const EngineRequest& request, c10::Device device,
                                     int capability);
std::unique_ptr<Module> open_script(const EngineRequest& request, c10::Device device);

}  // namespace lockstep::detail::inline network
