#include "device/device.hpp"

#include "base/error.hpp"

namespace lockstep::detail::inline device {

Space Device::space_of(const void* data, std::string_view what) {
  const int holder = gpu_of(data);
  require(holder < 0 || holder == gpu(),
          "{} is on GPU {}, but this rank is bound to GPU {}. Allocate it after "
          "cudaSetDevice(team.gpu()).",
          what, holder, gpu());
  return holder < 0 ? Space::host : Space::device;
}

void Device::require_own(const void* data, std::string_view what) {
  require(data != nullptr, "{} is a null pointer", what);
  require(space_of(data, what) == space(),
          "{} is host memory, but this rank is bound to GPU {}. Pass device or managed memory, or "
          "make the team with DeviceKind::cpu.",
          what, gpu());
}

}  // namespace lockstep::detail::inline device
