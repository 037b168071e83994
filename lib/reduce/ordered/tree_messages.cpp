#include "reduce/ordered/tree_messages.hpp"

namespace lockstep::detail::inline reduce {

std::vector<TreeMessage> messages_at(const SumPlan& plan, const TreeNode& node, Ranges slices) {
  if (slices.empty()) return {};
  const auto bounds = std::ranges::minmax(slices, {}, &Range::rank);
  const std::int64_t owners = bounds.max.rank - bounds.min.rank + 1;
  const auto sender = [&](Branch branch, int owner) {
    return plan
        .terms[branch.first + (std::int64_t{owner - bounds.min.rank} * branch.count / owners)];
  };

  std::vector<TreeMessage> messages;
  TreeMessage next;
  for (const Range& slice : slices) {
    next.range = slice;
    next.receiver = node.last ? SumPlan::Term{slice.rank, -1} : sender(node.whole, slice.rank);
    next.senders.clear();
    for (const Branch branch : node.branches) next.senders.push_back(sender(branch, slice.rank));
    if (messages.empty() || !slice.follows || messages.back().receiver != next.receiver ||
        messages.back().senders != next.senders) {
      messages.push_back(next);
    }
    Range& run = messages.back().range;
    run.bytes = advance(slice.data, slice.bytes) - advance(run.data, 0);
  }
  return messages;
}

}  // namespace lockstep::detail::inline reduce
