#include "base/error.hpp"
#include "device/gpu.hpp"

namespace lockstep::detail::inline device {

std::vector<GpuInfo> find_gpus() { return {}; }

std::unique_ptr<Device> open_gpu(int /*index*/) {
  fail(ErrorCode::unsupported, "this Lockstep was built without CUDA");
}

std::string cuda_version() { return {}; }

}  // namespace lockstep::detail::inline device
