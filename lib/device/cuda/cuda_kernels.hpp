#pragma once

#include <memory>

#include "device/cuda/context.hpp"
#include "device/kernels.hpp"

namespace lockstep::detail {

/// Loads every kernel now, since loading one later would wait for the whole GPU.
std::unique_ptr<Kernels> make_cuda_kernels(const Context& context);

}  // namespace lockstep::detail
