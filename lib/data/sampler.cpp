#include <lockstep/sampler.hpp>

#include <fmt/format.h>

#include <memory>

#include "base/access.hpp"
#include "data/batch_sampler.hpp"
#include "team/team_state.hpp"

namespace lockstep {
namespace {

using detail::Access;
using detail::BatchSampler;

std::shared_ptr<BatchSampler> make_sampler(detail::TeamState& team,
                                           detail::Sized<SamplerOptions> given) {
  team.collectives().enter("Sampler()");
  SamplerOptions options;
  std::shared_ptr<BatchSampler> sampler;
  team.agreement().agree([&] {
    options = detail::unpack(given);
    sampler = std::make_shared<BatchSampler>(options, team.rank(), team.size());
  });
  team.agreement().require_same(
      "the sampler's options",
      fmt::format("samples={} batch={} grain={} shuffle={} seed={}", options.samples, options.batch,
                  options.grain, options.shuffle, options.seed),
      "Every rank passes the size of the whole data set, the global batch and the same seed.");
  return sampler;
}

}  // namespace

Sampler::Sampler(Team& team, detail::Sized<SamplerOptions> options)
    : Trackable(make_sampler(*Access::state(team), options)) {}

const std::vector<Grain>& Sampler::next() { return Access::state_as<BatchSampler>(*this).next(); }

std::int64_t Sampler::epoch() const { return Access::state_as<BatchSampler>(*this).epoch(); }

std::int64_t Sampler::batches() const { return Access::state_as<BatchSampler>(*this).batches(); }

std::int64_t Sampler::batches_per_epoch() const {
  return Access::state_as<BatchSampler>(*this).batches_per_epoch();
}

}  // namespace lockstep
