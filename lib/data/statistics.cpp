#include <lockstep/statistics.hpp>

#include <cmath>

#include "base/floating_point.hpp"
#include "base/saveable.hpp"
#include "data/moments.hpp"
#include "data/normalise_kernels.hpp"
#include "device/launcher.hpp"

namespace lockstep {
namespace detail::inline data {
namespace {

class StatisticsState final : public Saveable {
 public:
  StatisticsState(std::shared_ptr<TeamState> team, std::int64_t features, Stream stream)
      : team_(std::move(team)),
        features_(features),
        stream_(stream),
        moments_(features),
        means_and_scales_(2 * features),
        on_device_(team_->device(), 2 * features, "bookkeeping") {}

  [[nodiscard]] const Moments& moments() const { return moments_; }

  void add(const ArrayView& samples) {
    team_->collectives().enter(
        fmt::format("Statistics::add({} features, {} so far)", features_, moments_.count));
    std::optional<HostArray> readable;
    FeatureArray array{};
    team_->agreement().agree([&] {
      readable.emplace(*team_, samples, stream_, argument);
      array = form_of(samples);
      array.data = readable->data();
    });
    const DefaultArithmetic arithmetic;
    moments_.merge(moments_over_ranks(*team_, array));
    derive_scales();
  }

  void rescale(const ArrayView& samples, Rescaling direction) const {
    const std::int64_t bytes = checked_bytes(samples, argument);
    const std::int64_t inner = form_of(samples).inner;
    if (moments_.count == 0)
      fail(ErrorCode::invalid_state, "these Statistics have no samples yet. Call add first.");
    if (bytes == 0) return;
    const bool on_device =
        team_->device().space_of(samples.data(), argument) == team_->device().space();
    const RescaleFeatures kernel{
        samples.data(), samples.type(), bytes / size_of(samples.type()),
        features_,      inner,          on_device ? on_device_.data() : means_and_scales_.data(),
        direction};
    Launcher& kernels = on_device ? team_->device().kernels() : host_kernels();
    kernels.launch(kernel, jobs_for(kernel.count), stream_);
  }

  std::vector<SavedArray> arrays() override {
    return {required_array("statistics", "count", &moments_.count),
            required_array("statistics", "mean", moments_.mean.data(), {features_}),
            required_array("statistics", "variance", moments_.variance.data(), {features_})};
  }

  void restored() override {
    const DefaultArithmetic arithmetic;
    derive_scales();
  }

 private:
  static constexpr std::string_view argument = "the array given to Statistics";

  [[nodiscard]] FeatureArray form_of(const ArrayView& samples) const {
    Shape shape = samples.shape();
    if (shape.size() == 1 && features_ == 1) shape.push_back(1);
    require(shape.size() >= 2 && shape[1] == features_ &&
                (samples.type() == f32 || samples.type() == f64),
            "{} is {}, and must be f32 or f64 of the shape [samples,{},...]", argument,
            describe(samples), features_);
    return {samples.data(), samples.type(), shape[0], features_,
            element_count({shape.begin() + 2, shape.end()})};
  }

  void derive_scales() {
    for (std::int64_t i = 0; i < features_; ++i) {
      means_and_scales_[i] = moments_.mean[i];
      means_and_scales_[features_ + i] =
          moments_.variance[i] > 0 ? std::sqrt(moments_.variance[i]) : 1;
    }
    team_->device().kernels().write(on_device_.data(), means_and_scales_.data(), on_device_.bytes(),
                                    stream_);
  }

  std::shared_ptr<TeamState> team_;
  std::int64_t features_;
  Stream stream_;
  Moments moments_;
  std::vector<double> means_and_scales_;
  DeviceArray<double> on_device_;  ///< A copy of those.
};

std::shared_ptr<StatisticsState> make_statistics(const std::shared_ptr<TeamState>& team,
                                                 std::int64_t features, Stream stream) {
  constexpr std::int64_t max_features = 1 << 24;
  team->collectives().enter("Statistics()");
  team->agreement().require_same("the number of features", std::to_string(features),
                                 "It is the size of the second axis, which no rank cuts.");
  require(features > 0 && features <= max_features, "Statistics take 1 to 2^24 features, not {}",
          features);
  std::shared_ptr<StatisticsState> state;
  team->agreement().agree(
      [&] { state = std::make_shared<StatisticsState>(team, features, stream); });
  return state;
}

StatisticsState& statistics_of(const Statistics& statistics) {
  return Access::state_as<StatisticsState>(statistics);
}

}  // namespace
}  // namespace detail::inline data

using detail::statistics_of;

Statistics::Statistics(Team& team, std::int64_t features, Stream stream)
    : Trackable(detail::make_statistics(detail::Access::state(team), features, stream)) {}

void Statistics::add(const ArrayView& samples) { statistics_of(*this).add(samples); }

void Statistics::normalise(const ArrayView& samples) const {
  statistics_of(*this).rescale(samples, detail::Rescaling::normalise);
}

void Statistics::denormalise(const ArrayView& samples) const {
  statistics_of(*this).rescale(samples, detail::Rescaling::denormalise);
}

std::int64_t Statistics::count() const { return statistics_of(*this).moments().count; }
std::int64_t Statistics::features() const { return std::ssize(mean()); }
const std::vector<double>& Statistics::mean() const { return statistics_of(*this).moments().mean; }

const std::vector<double>& Statistics::variance() const {
  return statistics_of(*this).moments().variance;
}

}  // namespace lockstep
