#include "reduce/parcels.hpp"

namespace lockstep::detail {

std::vector<Parcel> parcels_at(const SumPlan& plan, const Junction& junction, Ranges slices) {
  if (slices.empty()) return {};
  const auto bounds = std::ranges::minmax(slices, {}, &Range::rank);
  const std::int64_t owners = bounds.max.rank - bounds.min.rank + 1;
  const auto carrier = [&](Branch branch, int owner) {
    return plan
        .terms[branch.first + (std::int64_t{owner - bounds.min.rank} * branch.count / owners)];
  };

  std::vector<Parcel> parcels;
  Parcel next;
  for (const Range& slice : slices) {
    next.range = slice;
    next.collector =
        junction.last ? SumPlan::Term{slice.rank, -1} : carrier(junction.whole, slice.rank);
    next.carriers.clear();
    for (const Branch branch : junction.branches)
      next.carriers.push_back(carrier(branch, slice.rank));
    if (parcels.empty() || !slice.follows || parcels.back().collector != next.collector ||
        parcels.back().carriers != next.carriers) {
      parcels.push_back(next);
    }
    Range& run = parcels.back().range;
    run.bytes = advance(slice.data, slice.bytes) - advance(run.data, 0);
  }
  return parcels;
}

}  // namespace lockstep::detail
