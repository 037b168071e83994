#pragma once

#include <mutex>
#include <string>
#include <vector>

namespace lockstep::detail::inline team {

/// Finds the GPUs on which this process has a context by mistake. Thread-safe.
class ContextAudit {
 public:
  /// `bound` is the rank's GPU, or -1 on the CPU. `who` names the rank.
  ContextAudit(int bound, std::string who) : bound_(bound), who_(std::move(who)) {}

  /// Allows a context on another GPU.
  void declare_gpu(int gpu);
  [[nodiscard]] bool declared(int gpu) const;
  /// Names the contexts on GPUs neither bound nor declared. Empty when there are none.
  [[nodiscard]] std::string report() const;

 private:
  int bound_;
  std::string who_;
  mutable std::mutex mutex_;
  std::vector<int> declared_gpus_;
};

}  // namespace lockstep::detail::inline team
