#include <lockstep/sampler.hpp>

#include <fmt/format.h>

#include <array>
#include <memory>
#include <string>
#include <utility>

#include "base/access.hpp"
#include "data/batch_sampler.hpp"
#include "data/sampler_check.hpp"
#include "team/team_state.hpp"

namespace lockstep {
namespace detail::inline data {
namespace {

/// A rank's `BatchSampler`, and the checks that it is in step with those of the other ranks.
class SamplerState : public BatchSampler {
 public:
  SamplerState(const std::shared_ptr<TeamState>& team, const SamplerOptions& options)
      : BatchSampler(options, team->rank(), team->size()), team_(team) {}

  const std::vector<Grain>& draw_batch() {
    const std::vector<Grain>& grains = next();
    publish(1);
    return grains;
  }

  void check_before_save() override {
    const std::shared_ptr<TeamState> team = team_.lock();
    if (!team) return;
    Agreement& agreement = team->agreement();
    agreement.require_same("the position of a tracked sampler in its epoch",
                           std::to_string(position()),
                           "Every rank must call next() equally often. Do not track a sampler that "
                           "only some ranks use.");
    // Evaluation on one rank does this, and any rank's state is then fit to resume from.
    const bool epochs_differ =
        agreement.first_difference(std::array{static_cast<std::uint64_t>(epoch())}) >= 0;
    if (epochs_differ && !std::exchange(warned_, true) && agreement.rank() == 0) {
      warn(
          "a tracked sampler is out of step: its ranks are whole epochs apart, and a checkpoint "
          "holds only one epoch.");
    }
  }

  void restored() override {
    BatchSampler::restored();
    publish(0);
  }
  [[nodiscard]] const std::shared_ptr<SamplerProgress>& progress() const { return progress_; }

 private:
  void publish(int draws) {
    const std::scoped_lock lock(progress_->mutex);
    progress_->batches = batches();
    progress_->next_batch = shuffles() ? batches() : position();
    progress_->draws += draws;
    progress_->drawn_on = std::this_thread::get_id();
  }

  std::weak_ptr<TeamState> team_;  ///< A sampler does not keep its team alive.
  std::shared_ptr<SamplerProgress> progress_ = std::make_shared<SamplerProgress>();
  bool warned_ = false;
};

std::shared_ptr<SamplerState> make_sampler(const std::shared_ptr<TeamState>& owner,
                                           Sized<SamplerOptions> given) {
  TeamState& team = *owner;
  team.collectives().enter("Sampler()");
  SamplerOptions options;
  std::shared_ptr<SamplerState> sampler;
  team.agreement().agree([&] {
    options = unpack(given);
    sampler = std::make_shared<SamplerState>(owner, options);
  });
  team.agreement().require_same(
      "the sampler's options",
      fmt::format("samples={} batch={} grain={} shuffle={} seed={} drop_last={}", options.samples,
                  options.batch, options.grain, options.shuffle, options.seed, options.drop_last),
      "Every rank passes the size of the whole data set, the global batch and the same seed.");
  SamplerCheck::watch(team, sampler->progress());
  return sampler;
}

}  // namespace
}  // namespace detail::inline data

using detail::Access;
using detail::SamplerState;

Sampler::Sampler(Team& team, detail::Sized<SamplerOptions> options)
    : Trackable(detail::make_sampler(Access::state(team), options)) {}

const std::vector<Grain>& Sampler::next() {
  return Access::state_as<SamplerState>(*this).draw_batch();
}

std::int64_t Sampler::epoch() const { return Access::state_as<SamplerState>(*this).epoch(); }

std::int64_t Sampler::batches() const { return Access::state_as<SamplerState>(*this).batches(); }

std::int64_t Sampler::batches_per_epoch() const {
  return Access::state_as<SamplerState>(*this).batches_per_epoch();
}

}  // namespace lockstep
