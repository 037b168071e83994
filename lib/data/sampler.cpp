#include <lockstep/sampler.hpp>

#include "base/access.hpp"
#include "data/dealer.hpp"
#include "team/team_state.hpp"

namespace lockstep {
namespace {

using detail::Access;
using detail::Dealer;

std::shared_ptr<Dealer> make_dealer(detail::TeamState& team, detail::Sized<SamplerOptions> given) {
  team.collectives().enter("Sampler()");
  SamplerOptions options;
  std::shared_ptr<Dealer> dealer;
  team.agreement().agree([&] {
    options = detail::unpack(given);
    dealer = std::make_shared<Dealer>(options, team.rank(), team.size());
  });
  team.agreement().require_same(
      "the sampler's options",
      fmt::format("samples={} batch={} grain={} shuffle={} seed={}", options.samples, options.batch,
                  options.grain, options.shuffle, options.seed),
      "Every rank passes the size of the whole data set, the global batch and the same seed.");
  return dealer;
}

}  // namespace

Sampler::Sampler(Team& team, detail::Sized<SamplerOptions> options)
    : Trackable(make_dealer(*Access::state(team), options)) {}

const std::vector<Grain>& Sampler::next() { return Access::state_as<Dealer>(*this).next(); }

std::int64_t Sampler::epoch() const { return Access::state_as<Dealer>(*this).epoch(); }

std::int64_t Sampler::batches() const { return Access::state_as<Dealer>(*this).batches(); }

std::int64_t Sampler::batches_per_epoch() const {
  return Access::state_as<Dealer>(*this).batches_per_epoch();
}

}  // namespace lockstep
