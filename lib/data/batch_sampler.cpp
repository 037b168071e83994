#include "data/batch_sampler.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/shape.hpp"
#include "data/permutation.hpp"

namespace lockstep::detail::inline data {
namespace {

constexpr std::int64_t max_samples = std::int64_t{1} << 60;

/// The shuffles and the grains derive their seeds from separate streams.
enum SeedStream : std::uint64_t { for_shuffles, for_grains };

template <class T>
SavedArray scalar(const char* name, T& value) {
  return required_array("sampler", name, &value);
}

void require_same_data(std::int64_t saved, std::int64_t samples) {
  if (saved != samples) {
    fail(ErrorCode::mismatch,
         "the checkpoint's sampler has {} samples, and this one has {}. Resume with the same data, "
         "or load only the parameters and save to another folder.",
         saved, samples);
  }
}

}  // namespace

BatchSampler::BatchSampler(const SamplerOptions& options, int rank, int ranks)
    : batch_(std::min(options.batch, options.samples)),
      grain_(std::min(options.grain, batch_)),
      smallest_batch_(options.drop_last ? batch_ : 1),
      rank_(rank),
      ranks_(ranks),
      state_{.samples = options.samples, .seed = options.seed, .shuffle = options.shuffle} {
  require(options.samples > 0, "a sampler needs at least 1 sample, not {}", options.samples);
  require(options.batch > 0, "a sampler's batch must be at least 1, not {}", options.batch);
  require(options.grain >= 0, "a sampler's grain must be 0 or more, not {}", options.grain);
  require(!options.drop_last || options.batch <= options.samples,
          "drop_last would leave no batch of {} among {} samples", options.batch, options.samples);
  if (options.samples > max_samples) {
    fail(ErrorCode::limit, "a sampler takes at most 2^60 samples, not {}", options.samples);
  }
  // Enough for any batch, so that a step allocates nothing.
  const std::int64_t most_grains =
      grain_ == 0 ? 1 : share_of(divide_up(batch_, grain_), rank, ranks).count;
  grains_.reserve(most_grains);
  indices_.reserve(grain_ == 0 ? share_of(batch_, rank, ranks).count : most_grains * grain_);
}

std::unique_ptr<BatchSampler> BatchSampler::copy() const {
  const SamplerOptions options{.samples = state_.samples,
                               .batch = batch_,
                               .grain = grain_,
                               .drop_last = smallest_batch_ > 1};
  auto result = std::make_unique<BatchSampler>(options, rank_, ranks_);
  result->state_ = state_;
  return result;
}

std::int64_t BatchSampler::batches_per_epoch() const {
  return ((state_.samples - smallest_batch_) / batch_) + 1;
}

const std::vector<Grain>& BatchSampler::next() {
  const std::int64_t size = std::min(batch_, state_.samples - state_.position);
  const BatchCut cut{size, grain_, ranks_};
  draw(cut.samples_of(rank_));
  const std::uint64_t step_seed = derive_seed(derive_seed(state_.seed, for_grains), state_.batches);
  cut.make_grains(rank_, indices_, step_seed, grains_);

  ++state_.batches;
  state_.position += size;
  end_epoch_if_spent();
  return grains_;
}

void BatchSampler::end_epoch_if_spent() {
  if (state_.samples - state_.position >= smallest_batch_) return;
  state_.position = 0;
  ++state_.epoch;
}

void BatchSampler::draw(Share share) {
  const Permutation order(state_.samples,
                          derive_seed(derive_seed(state_.seed, for_shuffles), state_.epoch));
  indices_.resize(share.count);
  for (std::int64_t i = 0; i < share.count; ++i) {
    const std::int64_t position = state_.position + share.first + i;
    indices_[i] = state_.shuffle != 0 ? order(position) : position;
  }
}

std::vector<SavedArray> BatchSampler::arrays() {
  const std::int64_t ours = state_.samples;
  SavedArray samples = scalar("samples", state_.samples);
  samples.vet = [ours](const void* saved) {
    require_same_data(*static_cast<const std::int64_t*>(saved), ours);
  };
  SavedArray position = scalar("position", state_.position);
  position.vet = [ours](const void* saved) {
    const std::int64_t at = *static_cast<const std::int64_t*>(saved);
    if (at >= 0 && at < ours) return;
    fail(ErrorCode::mismatch, "the checkpoint's sampler is at sample {}, and this one has {}", at,
         ours);
  };
  return {samples,
          position,
          scalar("epoch", state_.epoch),
          scalar("batches", state_.batches),
          scalar("seed", state_.seed),
          scalar("shuffle", state_.shuffle)};
}

}  // namespace lockstep::detail::inline data
