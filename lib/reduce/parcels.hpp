// What travels through one junction: runs of slices that go the same way, as one message each.
#pragma once

#include "reduce/sum_tree.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail {

struct Parcel {
  Range range;
  /// Where the junction's sum goes. From the last one that is the owner's home, as slot -1.
  SumPlan::Term collector;
  /// For each branch, the term whose place holds that branch's sum.
  std::vector<SumPlan::Term> carriers;
};

/// A branch's terms carry equal runs of the owners' slices. So all share the work, and however many
/// owners there are, a rank has a few parcels for each branch. The same on every rank.
std::vector<Parcel> parcels_at(const SumPlan& plan, const Junction& junction, Ranges slices);

}  // namespace lockstep::detail
