#include "data/dealer.hpp"

#include "base/error.hpp"
#include "base/shape.hpp"
#include "data/permutation.hpp"

namespace lockstep::detail {
namespace {

constexpr std::int64_t max_samples = std::int64_t{1} << 60;

/// Keep the seeds of the shuffles apart from those of the grains.
enum SeedUse : std::uint64_t { for_shuffles, for_grains };

template <class T>
SavedArray scalar(const char* name, T& value) {
  return {.group = "sampler", .name = name, .type = dtype_of<T>(), .extents = {{0, 1, &value}}};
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

Dealer::Dealer(const SamplerOptions& options, int rank, int ranks)
    : batch_(std::min(options.batch, options.samples)),
      grain_(std::min(options.grain, batch_)),
      rank_(rank),
      ranks_(ranks),
      place_{.samples = options.samples, .seed = options.seed, .shuffle = options.shuffle} {
  require(options.samples > 0, "a sampler needs at least 1 sample, not {}", options.samples);
  require(options.batch > 0, "a sampler's batch must be at least 1, not {}", options.batch);
  require(options.grain >= 0, "a sampler's grain must be 0 or more, not {}", options.grain);
  if (options.samples > max_samples) {
    fail(ErrorCode::limit, "a sampler takes at most 2^60 samples, not {}", options.samples);
  }
  // Enough for any batch, so that a step allocates nothing.
  const std::int64_t most_grains = grain_ == 0 ? 1 : share(divide_up(batch_, grain_)).count;
  grains_.reserve(most_grains);
  indices_.reserve(grain_ == 0 ? share(batch_).count : most_grains * grain_);
}

std::int64_t Dealer::batches_per_epoch() const { return divide_up(place_.samples, batch_); }

const std::vector<Grain>& Dealer::next() {
  const std::int64_t size = std::min(batch_, place_.samples - place_.position);
  const Run mine = samples_of(size);
  draw(mine);
  cut_into_grains(mine);

  ++place_.batches;
  place_.position += size;
  if (place_.position == place_.samples) {
    place_.position = 0;
    ++place_.epoch;
  }
  return grains_;
}

Dealer::Run Dealer::share(std::int64_t total) const {
  const std::int64_t each = total / ranks_;
  const std::int64_t spare = total % ranks_;
  return {(each * rank_) + std::min<std::int64_t>(rank_, spare), each + (rank_ < spare ? 1 : 0)};
}

Dealer::Run Dealer::samples_of(std::int64_t size) const {
  if (grain_ == 0) return share(size);
  const Run grains = share(divide_up(size, grain_));
  const std::int64_t first = std::min(grains.first * grain_, size);
  return {first, std::min(grains.count * grain_, size - first)};
}

void Dealer::draw(Run run) {
  const Permutation order(place_.samples,
                          derive_seed(derive_seed(place_.seed, for_shuffles), place_.epoch));
  indices_.resize(run.count);
  for (std::int64_t i = 0; i < run.count; ++i) {
    const std::int64_t position = place_.position + run.first + i;
    indices_[i] = place_.shuffle != 0 ? order(position) : position;
  }
}

void Dealer::cut_into_grains(Run run) {
  const std::uint64_t step_seed = derive_seed(derive_seed(place_.seed, for_grains), place_.batches);
  const std::int64_t size = grain_ == 0 ? run.count : grain_;
  std::int64_t index = grain_ == 0 ? rank_ : run.first / grain_;
  grains_.clear();
  for (std::int64_t offset = 0; offset < run.count; offset += size, ++index) {
    const std::int64_t count = std::min(size, run.count - offset);
    grains_.push_back({.index = index,
                       .weight = static_cast<double>(count),
                       .last = offset + count == run.count,
                       .seed = derive_seed(step_seed, index),
                       .samples = indices_.data() + offset,
                       .count = count});
  }
}

std::vector<SavedArray> Dealer::arrays() {
  const std::int64_t ours = place_.samples;
  SavedArray samples = scalar("samples", place_.samples);
  samples.vet = [ours](const void* saved) {
    require_same_data(*static_cast<const std::int64_t*>(saved), ours);
  };
  SavedArray position = scalar("position", place_.position);
  position.vet = [ours](const void* saved) {
    const std::int64_t at = *static_cast<const std::int64_t*>(saved);
    if (at >= 0 && at < ours) return;
    fail(ErrorCode::mismatch, "the checkpoint's sampler is at sample {}, and this one has {}", at,
         ours);
  };
  return {samples,
          position,
          scalar("epoch", place_.epoch),
          scalar("batches", place_.batches),
          scalar("seed", place_.seed),
          scalar("shuffle", place_.shuffle)};
}

}  // namespace lockstep::detail
