// How the terms of a slice reach its owner. If every rank sent its own there, the owner's traffic
// would grow with the ranks. So the sum's tree is cut into nodes of a few branches each, and only a
// node's sum travels on. Up to `fan_in` ranks of one host there is one node, and it is on the
// owner.
#pragma once

#include <span>
#include <vector>

namespace lockstep::detail::inline reduce {

struct SumPlan;

/// Consecutive terms of a plan, which make up a subtree of its sum.
struct Branch {
  int first = 0;
  int count = 0;
};

struct TreeNode {
  Branch whole;
  std::vector<Branch> branches;
  int stage = 0;      ///< Above that of every node that feeds it; 0 if its branches are terms.
  bool last = false;  ///< Whether its sum goes to the owner rather than to another node.
};

/// The nodes that the plan's rank takes part in, in an order that all ranks can follow. None
/// has more than `fan_in` branches, unless those are the terms of at most `fan_in` ranks.
/// As far as that allows, no branch spans two of the ranks' `hosts`.
std::vector<TreeNode> nodes_of(const SumPlan& plan, int fan_in, std::span<const int> hosts);

}  // namespace lockstep::detail::inline reduce
