// What travels through one node: runs of slices that go the same way, as one message each.
#pragma once

#include "reduce/ordered/sum_tree.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail::inline reduce {

struct TreeMessage {
  Range range;
  /// Where the node's sum goes. For the last node, that is the owner's own array (slot -1).
  SumPlan::Term receiver;
  /// For each branch, the term whose place holds that branch's sum.
  std::vector<SumPlan::Term> senders;
};

/// A branch's terms hold equal runs of the owners' slices. So all share the work, and however many
/// owners there are, a rank has a few messages for each branch. The same on every rank.
std::vector<TreeMessage> messages_at(const SumPlan& plan, const TreeNode& node, Ranges slices);

}  // namespace lockstep::detail::inline reduce
