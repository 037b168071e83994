#include <stdexcept>

#include "../device.hpp"

namespace lockstep::bench {

std::unique_ptr<Device> make_cuda_device(int /*gpu*/) {
  throw std::runtime_error("the benchmarks were built without CUDA; pass --device cpu");
}

}  // namespace lockstep::bench
