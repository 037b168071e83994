#pragma once

#include <memory>

#include "device/cuda/context.hpp"
#include "device/launcher.hpp"

namespace lockstep::detail::inline device {

/// Loads every kernel now, since loading one later would wait for the whole GPU.
std::unique_ptr<Launcher> make_cuda_launcher(const Context& context);

}  // namespace lockstep::detail::inline device
