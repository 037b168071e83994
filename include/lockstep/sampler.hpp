#pragma once

#include <lockstep/team.hpp>

namespace lockstep {

/// For `Sampler`.
struct SamplerOptions {
  std::int64_t samples = 0;  ///< The size of the data set.
  std::int64_t batch = 0;    ///< Samples in a global batch. An epoch's last batch may be short.
  /// Samples in a grain. 0 gives each rank one grain, whose size then depends on the team's.
  std::int64_t grain = 0;
  bool shuffle = true;     ///< If false, the samples come in order.
  std::uint64_t seed = 0;  ///< Decides the random choices.
  bool drop_last = false;  ///< Leaves out an epoch's last batch if it is short.
};

/// Splits a seeded shuffle among the ranks, in constant memory. Each sample comes once an epoch, in
/// global batches that are the same on any number of ranks.
///
/// Restoring brings back its position, `seed` and `shuffle`. `batch`, `grain` and `drop_last` may
/// differ from the saved run's; `samples` may not.
class LOCKSTEP_API Sampler : public Trackable {
 public:
  /// Makes a sampler. Every rank passes the same options.
  /// Collective, between steps; waits for the ranks; fails on all: invalid_argument, mismatch.
  Sampler(Team& team, const SamplerOptions& options) : Sampler(team, detail::sized(options)) {}

  /// This rank's grains of the next batch: none, one or many. Valid until the next call. Every rank
  /// calls it once a step; it does not communicate. If ranks train on different batches because
  /// they did not, the following step throws on all, and so does a save.
  /// Local; no wait; no errors.
  const std::vector<Grain>& next();
  /// Epochs whose every batch has been drawn. Local; no wait; no errors.
  [[nodiscard]] std::int64_t epoch() const;
  /// Batches drawn since the start of the run. Local; no wait; no errors.
  [[nodiscard]] std::int64_t batches() const;
  /// The number of batches in an epoch. Local; no wait; no errors.
  [[nodiscard]] std::int64_t batches_per_epoch() const;

 private:
  Sampler(Team& team, detail::Sized<SamplerOptions> options);
};

}  // namespace lockstep
