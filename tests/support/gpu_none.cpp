#include <stdexcept>

#include "support/gpu.hpp"

namespace lockstep::test::gpu {
namespace {

[[noreturn]] void refuse() { throw std::logic_error("these tests were built without CUDA"); }

}  // namespace

std::shared_ptr<void> allocate(std::int64_t /*bytes*/) { refuse(); }
std::shared_ptr<void> allocate_managed(std::int64_t /*bytes*/) { refuse(); }
std::shared_ptr<void> allocate_pinned(std::int64_t /*bytes*/) { refuse(); }
void select(int /*device*/) { refuse(); }
OwnedStream make_stream() { refuse(); }
OwnedStream make_blocking_stream() { refuse(); }
void synchronize(Stream /*stream*/) { refuse(); }
bool is_idle(Stream /*stream*/) { refuse(); }
void add_scaled(float* /*gradient*/, std::int64_t /*count*/, float /*amount*/,
                const float* /*scale*/, Stream /*stream*/) {
  refuse();
}
std::function<void()> capture(Stream /*stream*/, const std::function<void()>& /*enqueue*/) {
  refuse();
}
std::shared_ptr<void> spin(Stream /*stream*/, double /*seconds*/) { refuse(); }

}  // namespace lockstep::test::gpu
