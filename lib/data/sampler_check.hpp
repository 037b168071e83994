// Notices samplers that are at different batches on different ranks.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "team/team_state.hpp"

namespace lockstep::detail::inline data {

/// How far one sampler has come on this rank. A loader thread may draw while another thread steps.
struct SamplerProgress {
  std::mutex mutex;
  std::int64_t batches = 0;
  /// Equal on two ranks if their next batches have the same samples. Without a shuffle, that is so
  /// even if they are whole epochs apart.
  std::int64_t next_batch = 0;
  std::int64_t draws = 0;  ///< Since the last step.
  std::thread::id drawn_on;
};

/// Compares a team's samplers across the ranks. Each step starts one nonblocking allreduce of their
/// progress and reads that of the step before, so ranks do not wait for each other.
///
/// A program may rightly use a sampler on some ranks only, as for evaluation, and `next` does not
/// say what a batch is for. So a difference is an error only if the sampler evidently feeds the
/// steps of all ranks. Otherwise it draws one warning.
///
/// The team owns this object, because a rank that has destroyed its samplers must still take part.
class SamplerCheck {
 public:
  /// Collective. Makes the team's check, if it has none yet, and adds a sampler to it.
  static void watch(TeamState& team, const std::shared_ptr<SamplerProgress>& progress);

  explicit SamplerCheck(TeamState& team);
  ~SamplerCheck();
  SamplerCheck(const SamplerCheck&) = delete;
  SamplerCheck& operator=(const SamplerCheck&) = delete;

 private:
  struct Watched {
    std::weak_ptr<SamplerProgress> progress;
    std::int64_t number = 0;  ///< Among the team's samplers, from 1.
    bool warned = false;
  };

  void start_comparison();
  /// Throws on every rank if the comparison that is under way proves a mistake.
  void finish_comparison();
  void close() noexcept;

  Monitor& monitor_;
  Comm comm_;
  std::vector<Watched> watched_;
  std::int64_t made_ = 0;
  std::optional<Pending> comparison_;
  std::shared_ptr<void> step_hook_;
  FinalizeHook finalize_hook_;
};

}  // namespace lockstep::detail::inline data
