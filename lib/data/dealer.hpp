// The sampler's arithmetic, which needs no team: which samples a rank gets at each step.
#pragma once

#include <lockstep/sampler.hpp>

#include "base/saveable.hpp"

namespace lockstep::detail {

class Dealer : public Saveable {
 public:
  Dealer(const SamplerOptions& options, int rank, int ranks);

  const std::vector<Grain>& next();
  [[nodiscard]] std::int64_t epoch() const { return place_.epoch; }
  [[nodiscard]] std::int64_t batches() const { return place_.batches; }
  [[nodiscard]] std::int64_t batches_per_epoch() const;

  [[nodiscard]] std::vector<SavedArray> arrays() override;

 private:
  /// A point in an endless order of samples. It counts samples rather than batches, so that a
  /// resumed run may change its batch size and still see each sample once an epoch.
  struct Place {
    std::int64_t samples = 0;
    std::uint64_t seed = 0;
    std::uint8_t shuffle = 0;
    std::int64_t epoch = 0;
    std::int64_t position = 0;  ///< Samples dealt in this epoch.
    std::int64_t batches = 0;
  };

  /// Consecutive items.
  struct Run {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  /// This rank's part of `total` items. The lowest ranks take one more than the rest.
  [[nodiscard]] Run share(std::int64_t total) const;
  /// This rank's part of a batch of `size` samples.
  [[nodiscard]] Run samples_of(std::int64_t size) const;
  void draw(Run run);
  void cut_into_grains(Run run);

  std::int64_t batch_;
  std::int64_t grain_;
  int rank_;
  int ranks_;
  Place place_;
  std::vector<std::int64_t> indices_;
  std::vector<Grain> grains_;
};

}  // namespace lockstep::detail
