#include <stdexcept>

#include "../raw_nccl.hpp"

namespace lockstep::bench {

NcclSum connect_nccl(Stream /*stream*/) {
  throw std::runtime_error("the benchmarks were built without NCCL");
}

}  // namespace lockstep::bench
