#include "base/error.hpp"
#include "transport/nccl/nccl_transport.hpp"

namespace lockstep::detail::inline transport {
namespace {

[[noreturn]] void not_built() {
  fail(ErrorCode::unsupported,
       "this Lockstep was built without NCCL. Configure it --with-nccl, or use "
       "LOCKSTEP_TRANSPORT=mpi.");
}

}  // namespace

std::string nccl_version() { return {}; }

std::string make_nccl_id() { not_built(); }

Task open_nccl_transport(std::unique_ptr<Transport>& /*result*/, Device& /*device*/,
                         const Comm& /*comm*/, const std::string& /*id*/) {
  not_built();
}

}  // namespace lockstep::detail::inline transport
