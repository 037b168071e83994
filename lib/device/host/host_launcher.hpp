#pragma once

#include "device/launcher.hpp"

namespace lockstep::detail::inline device {

class HostLauncher final : public Launcher {
 public:
  /// Until this is started, the calling thread does everything.
  [[nodiscard]] ThreadPool& threads() { return threads_; }

  void for_jobs(std::int64_t jobs, std::int64_t chunk, const JobRange& action) override {
    threads_.run(jobs, chunk, action);
  }
  std::int64_t grouping_workspace(std::int64_t /*count*/) override { return 0; }
  void group_by_key(const KeyGroups& list, std::int64_t count, int bits,
                    std::span<std::byte> workspace, Stream stream) override;

 private:
  void run(const Launch& launch, Stream stream) override;

  ThreadPool threads_;
};

}  // namespace lockstep::detail::inline device
