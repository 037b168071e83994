// The sampler's arithmetic, which needs no team: which samples a rank gets at each step.
#pragma once

#include <lockstep/sampler.hpp>

#include <cstdint>
#include <vector>

#include "base/saveable.hpp"
#include "data/batch_cut.hpp"

namespace lockstep::detail::inline data {

class BatchSampler : public Saveable {
 public:
  BatchSampler(const SamplerOptions& options, int rank, int ranks);

  /// One that draws the same batches from here on.
  [[nodiscard]] std::unique_ptr<BatchSampler> copy() const;

  const std::vector<Grain>& next();
  [[nodiscard]] std::int64_t epoch() const { return state_.epoch; }
  [[nodiscard]] std::int64_t batches() const { return state_.batches; }
  /// Samples drawn in this epoch.
  [[nodiscard]] std::int64_t position() const { return state_.position; }
  [[nodiscard]] bool shuffles() const { return state_.shuffle != 0; }
  [[nodiscard]] std::int64_t batches_per_epoch() const;

  [[nodiscard]] std::vector<SavedArray> arrays() override;
  /// The saved run may have had smaller batches, or have kept the short one.
  void restored() override { end_epoch_if_spent(); }

 private:
  /// What a checkpoint holds. The position counts samples rather than batches, so that a resumed
  /// run may change its batch size and still see each sample once an epoch.
  struct State {
    std::int64_t samples = 0;
    std::uint64_t seed = 0;
    std::uint8_t shuffle = 0;
    std::int64_t epoch = 0;
    std::int64_t position = 0;
    std::int64_t batches = 0;
  };

  void end_epoch_if_spent();
  void draw(Share share);

  std::int64_t batch_;
  std::int64_t grain_;
  std::int64_t smallest_batch_;
  int rank_;
  int ranks_;
  State state_;
  std::vector<std::int64_t> indices_;
  std::vector<Grain> grains_;
};

}  // namespace lockstep::detail::inline data
