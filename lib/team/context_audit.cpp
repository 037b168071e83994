#include "team/context_audit.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.hpp"
#include "device/gpu.hpp"

namespace lockstep::detail::inline team {

void ContextAudit::declare_gpu(int gpu) {
  require(bound_ >= 0, "GPU {} cannot be declared on a CPU team", gpu);
  const auto visible = std::ssize(find_gpus());
  require(gpu >= 0 && gpu < visible, "GPU {} cannot be declared: this rank sees GPUs 0 to {}", gpu,
          visible - 1);
  const std::scoped_lock lock(mutex_);
  declared_gpus_.push_back(gpu);
}

bool ContextAudit::declared(int gpu) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::find(declared_gpus_, gpu) != declared_gpus_.end();
}

std::string ContextAudit::report() const {
  if (bound_ < 0) return {};
  std::vector<int> strays;
  for (const GpuInfo& gpu : find_gpus()) {
    if (gpu.has_context && gpu.index != bound_ && !declared(gpu.index)) strays.push_back(gpu.index);
  }
  if (strays.empty()) return {};
  return fmt::format(
      "{} is bound to GPU {}, but its process also has a context on GPU {}, which takes memory "
      "from the rank there. Make the team before any CUDA call, and call "
      "cudaSetDevice(team.gpu()) first on every new thread. If it is meant, call "
      "team.declare_gpu.",
      who_, bound_, fmt::join(strays, " and GPU "));
}

}  // namespace lockstep::detail::inline team
