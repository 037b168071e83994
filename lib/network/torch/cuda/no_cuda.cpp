#include "base/error.hpp"
#include "network/torch/gpu.hpp"

namespace lockstep::detail::inline network {

std::unique_ptr<TorchGpu> open_torch_gpu(int /*gpu*/, Stream /*stream*/) {
  fail(ErrorCode::unsupported,
       "the team is on GPUs, but Lockstep's plug-in was built on a libtorch without CUDA. Give "
       "--with-torch one that has it, or set LOCKSTEP_DEVICE=cpu.");
}

}  // namespace lockstep::detail::inline network
