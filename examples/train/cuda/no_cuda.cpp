// Takes the place of the GPU's network in a build without CUDA or without cuBLAS.
#include <lockstep/error.hpp>

#include "../layers.hpp"

namespace train {

std::unique_ptr<Network> make_cuda_network(ls::Team& /*team*/, const Dataset& /*data*/,
                                           const Plan& /*plan*/,
                                           const NetworkOptions& /*options*/) {
  throw ls::Error(ls::ErrorCode::unsupported,
                  "this network was built without CUDA or without cuBLAS: install both and build "
                  "it again, or pass --device cpu");
}

}  // namespace train
