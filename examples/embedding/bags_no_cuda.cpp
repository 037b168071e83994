#include <stdexcept>

#include "bags.hpp"

void embedding::backward_on_gpu(const Bags& /*bags*/) {
  throw std::logic_error("this example was built without CUDA");
}
