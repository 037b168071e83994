#include "reduce/ordered/tree_nodes.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "reduce/ordered/sum_tree.hpp"

namespace lockstep::detail::inline reduce {
namespace {

class Router {
 public:
  Router(const SumPlan& plan, int fan_in, std::span<const int> hosts)
      : plan_(plan), fan_in_(fan_in), hosts_(hosts) {
    int ranks = 0;
    for (const SumPlan::Term term : plan.terms)
      ranks_so_far_.push_back(term.slot == 0 ? ++ranks : ranks);
  }

  std::vector<TreeNode> route() {
    add_node({0, static_cast<int>(plan_.terms.size())}, true);
    std::ranges::stable_sort(mine_, {}, &Turn::order);
    std::vector<TreeNode> nodes;
    nodes.reserve(mine_.size());
    for (Turn& turn : mine_) nodes.push_back(std::move(turn.node));
    return nodes;
  }

 private:
  struct Turn {
    std::pair<int, int> order;
    TreeNode node;
  };

  [[nodiscard]] int ranks_in(Branch branch) const {
    return ranks_so_far_[branch.first + branch.count - 1] - ranks_so_far_[branch.first] + 1;
  }

  /// Whether one node can add up its terms, all of which are on one host.
  [[nodiscard]] bool is_flat(Branch branch) const {
    const auto host_of = [&](int term) {
      return hosts_.empty() ? 0 : hosts_[plan_.terms[term].rank];
    };
    return ranks_in(branch) <= fan_in_ &&
           host_of(branch.first) == host_of(branch.first + branch.count - 1);
  }

  [[nodiscard]] bool has_own_term(Branch branch) const {
    const int first_own = plan_.home + 1 - plan_.own_terms;
    return plan_.own_terms > 0 && first_own < branch.first + branch.count &&
           branch.first <= plan_.home;
  }

  /// The first term of the right one of a branch's two subtrees.
  [[nodiscard]] int fork_of(Branch branch) const {
    const auto starts = std::span(plan_.starts).subspan(branch.first, branch.count);
    const auto highest = std::bit_floor(static_cast<std::uint64_t>(starts.front() ^ starts.back()));
    const auto right = std::ranges::partition_point(starts, [&](std::int64_t start) {
      return (static_cast<std::uint64_t>(start) & highest) == 0;
    });
    return branch.first + static_cast<int>(right - starts.begin());
  }

  /// Splits as little as it can: the first stage moves the most data, so it should span as many
  /// ranks as possible.
  [[nodiscard]] std::vector<Branch> branches_of(Branch whole) const {
    std::vector<Branch> branches;
    if (is_flat(whole)) {
      for (int term = 0; term < whole.count; ++term) branches.push_back({whole.first + term, 1});
      return branches;
    }
    for (branches = {whole}; std::ssize(branches) < fan_in_ || ranks_in(whole) <= fan_in_;) {
      const auto widest = std::ranges::max_element(
          branches, {}, [&](Branch branch) { return is_flat(branch) ? 0 : ranks_in(branch); });
      if (is_flat(*widest)) break;
      const int fork = fork_of(*widest);
      const Branch right{fork, widest->first + widest->count - fork};
      widest->count -= right.count;
      branches.insert(widest + 1, right);
    }
    return branches;
  }

  /// Returns its stage.
  int add_node(Branch whole, bool last) {
    TreeNode node{.whole = whole, .branches = branches_of(whole), .last = last};
    for (const Branch branch : node.branches) {
      if (branch.count == 1) continue;
      node.stage = std::max(node.stage, add_node(branch, false) + 1);
    }
    const int stage = node.stage;
    // A rank may have terms in two neighbouring nodes. If all took the left one first, each
    // would wait for the one before it, so every other node goes first.
    const int parity = ranks_in(whole) > 1 ? shared_nodes_[stage]++ % 2 : 0;
    if (last || has_own_term(whole)) {
      mine_.push_back({{stage, parity}, std::move(node)});
    }
    return stage;
  }

  const SumPlan& plan_;
  int fan_in_;
  std::span<const int> hosts_;
  std::vector<int> ranks_so_far_;    ///< By term, how many ranks hold it and those before it.
  std::map<int, int> shared_nodes_;  ///< By stage, the number that span several ranks.
  std::vector<Turn> mine_;
};

}  // namespace

std::vector<TreeNode> nodes_of(const SumPlan& plan, int fan_in, std::span<const int> hosts) {
  if (plan.terms.empty()) return {};
  return Router(plan, fan_in, hosts).route();
}

}  // namespace lockstep::detail::inline reduce
