#include "reduce/ordered/reduce_scatter.hpp"

#include <algorithm>
#include <map>

#include "reduce/ordered/tree_messages.hpp"

namespace lockstep::detail::inline reduce {
namespace {

constexpr std::int64_t vector_bytes = 16;
constexpr std::int64_t max_terms_a_rank = 128;

/// One rank's part in one node of the tree. It goes in rounds, each of which fills the scratch
/// memory of every receiver once.
class NodeSum {
 public:
  NodeSum(const OrderedReduceScatter& sum, const SumPlan& plan, const TreeNode& node,
          const PartialSums& sums, Ranges slices)
      : sum_(sum),
        plan_(plan),
        node_(node),
        sums_(sums),
        messages_(messages_at(plan, node, slices)) {
    // Only a rank that is alone has no scratch memory.
    stride_ = sum.scratch.empty() ? std::numeric_limits<std::int64_t>::max()
                                  : std::ssize(sum.scratch) / width() / vector_bytes * vector_bytes;
    for (int number = 0; const TreeMessage& message : messages_) {
      collected_[message.receiver.rank].push_back(
          {message.range.data, message.range.bytes, number++});
    }
    for (const auto& [receiver, ranges] : collected_) {
      rounds_.try_emplace(receiver, ranges, stride_);
    }
  }

  Task run(DType type, Stream stream) {
    while (next_round()) {
      const std::vector<Range> sends = outgoing();
      const std::vector<Range> receives = incoming();
      co_await sum_.transport.alltoall(sends, receives, stream);
      for (const Part& part : own_parts()) {
        sum_.kernels.add(additions(part), part.range.bytes / size_of(type), type, stream);
      }
    }
  }

 private:
  /// In place of a rank, its range has the number of its message.
  using Part = Batches::Part;

  [[nodiscard]] int width() const { return static_cast<int>(node_.branches.size()); }

  /// False once every message is used up.
  bool next_round() {
    bool any = false;
    for (auto& [receiver, batches] : rounds_) any |= batches.next();
    return any;
  }

  [[nodiscard]] std::span<const Part> own_parts() const {
    const auto found = rounds_.find(sum_.rank);
    return found == rounds_.end() ? std::span<const Part>() : found->second.parts();
  }

  [[nodiscard]] SumPlan::Term sender(int branch, const Part& part) const {
    return messages_[part.range.rank].senders[branch];
  }

  /// Where this rank has a part of one of its own terms.
  [[nodiscard]] void* own(SumPlan::Term term, const Part& part) const {
    const bool is_home = term.slot < 0 || term.slot + 1 == plan_.own_terms;
    return is_home ? part.range.data : sums_.in_slot(term.slot, part.range.data);
  }

  [[nodiscard]] void* target(const Part& part) const {
    return own(messages_[part.range.rank].receiver, part);
  }

  /// The branch that is at the target already. If none is, what the target held has been sent on,
  /// and the first branch takes its place.
  [[nodiscard]] int branch_at_target(const Part& part) const {
    for (int branch = 0; branch < width(); ++branch) {
      const SumPlan::Term term = sender(branch, part);
      if (term.rank == sum_.rank && own(term, part) == target(part)) return branch;
    }
    return 0;
  }

  [[nodiscard]] void* place(int branch, int at_target, const Part& part) const {
    if (branch == at_target) return target(part);
    const SumPlan::Term term = sender(branch, part);
    if (term.rank == sum_.rank) return own(term, part);
    return sum_.scratch.data() + (branch * stride_) + part.offset;
  }

  [[nodiscard]] std::vector<Range> outgoing() const {
    std::vector<Range> sends;
    for (const auto& [receiver, batches] : rounds_) {
      if (receiver == sum_.rank) continue;
      for (const Part& part : batches.parts()) {
        for (int branch = 0; branch < width(); ++branch) {
          const SumPlan::Term term = sender(branch, part);
          if (term.rank != sum_.rank) continue;
          sends.push_back({own(term, part), part.range.bytes, receiver});
        }
      }
    }
    return sends;
  }

  [[nodiscard]] std::vector<Range> incoming() const {
    std::vector<Range> receives;
    for (const Part& part : own_parts()) {
      const int at_target = branch_at_target(part);
      for (int branch = 0; branch < width(); ++branch) {
        const int from = sender(branch, part).rank;
        if (from == sum_.rank) continue;
        receives.push_back({place(branch, at_target, part), part.range.bytes, from});
      }
    }
    return receives;
  }

  [[nodiscard]] std::vector<Addition> additions(const Part& part) const {
    std::vector<Addition> result;
    const int at_target = branch_at_target(part);
    const SumPlan::Term first = sender(at_target, part);
    if (first.rank == sum_.rank && own(first, part) != target(part)) {
      result.push_back({target(part), own(first, part), Addition::move});
    }
    for (const auto [into, from] : plan_.merges_at(node_, at_target)) {
      result.push_back({place(into, at_target, part), place(from, at_target, part)});
    }
    return result;
  }

  const OrderedReduceScatter& sum_;
  const SumPlan& plan_;
  const TreeNode& node_;
  const PartialSums& sums_;
  std::vector<TreeMessage> messages_;
  std::int64_t stride_;  ///< The bytes of each branch that a receiver takes in one round.
  std::map<int, std::vector<Range>> collected_;  ///< The messages, by their receiver.
  std::map<int, Batches> rounds_;                ///< Likewise.
};

}  // namespace

std::vector<Addition> PartialSums::merge_last(Run run, void* place) const {
  std::vector<Addition> additions;
  const int completed = slot_of_last(run);
  for (int slot = slot_of_last({run.first, run.count - 1}); slot >= completed; --slot) {
    additions.push_back({place, in_slot(slot, place)});
  }
  return additions;
}

std::vector<Addition> PartialSums::merge_and_store(Run run, void* place) const {
  std::vector<Addition> additions = merge_last(run, place);
  additions.push_back({in_slot(slot_of_last(run), place), place, Addition::move});
  return additions;
}

std::int64_t OrderedReduceScatter::scratch_bytes(int ranks, int fan_in, std::int64_t wanted) {
  if (ranks == 1) return 0;
  return std::max(wanted, std::min(ranks, fan_in) * max_terms_a_rank * vector_bytes);
}

Task OrderedReduceScatter::run(const SumPlan& plan, std::span<const TreeNode> nodes,
                               const PartialSums& sums, Ranges slices, DType type,
                               Stream stream) const {
  for (const TreeNode& node : nodes) {
    NodeSum node_sum(*this, plan, node, sums, slices);
    co_await node_sum.run(type, stream);
  }
}

}  // namespace lockstep::detail::inline reduce
