#include "reduce/ordered/sum_tree.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.hpp"
#include "base/text.hpp"

namespace lockstep::detail::inline reduce {
namespace {

/// Neighbouring subtrees meet at the height of the highest bit in which their indices differ, and
/// the lowest meetings come first.
std::vector<SumPlan::Merge> merges_of(std::span<const std::int64_t> starts, int home) {
  struct Waiting {
    int holder;
    std::uint64_t height;  ///< At which it meets what follows it.
  };
  std::vector<SumPlan::Merge> merges;
  std::vector<Waiting> stack;
  for (int term = 0; term < std::ssize(starts); ++term) {
    const bool last = term + 1 == std::ssize(starts);
    const auto height = static_cast<std::uint64_t>(last ? -1 : starts[term] ^ starts[term + 1]);
    int holder = term;
    for (; !stack.empty() && stack.back().height < height; stack.pop_back()) {
      // Addition commutes exactly, so either side may hold the result.
      int other = stack.back().holder;
      if (holder != home) std::swap(holder, other);
      merges.push_back({holder, other});
    }
    stack.push_back({holder, height});
  }
  return merges;
}

/// Spreads `count` places over a power of two, so that every fork of the tree is even.
std::int64_t spread(std::int64_t place, std::int64_t count) { return (place << 31) / count; }

/// Makes the ranks of each host a subtree.
std::int64_t place_by_host(std::span<const int> hosts, int rank) {
  const auto neighbours = std::ranges::equal_range(hosts, hosts[rank]);
  return (spread(hosts[rank], hosts.back() + 1) << 31) |
         spread(rank - (neighbours.begin() - hosts.begin()), std::ssize(neighbours));
}

}  // namespace

std::vector<std::int64_t> subtrees_of(Run run) {
  std::vector<std::int64_t> starts;
  const std::int64_t end = run.first + run.count;
  for (std::int64_t start = run.first; start < end;) {
    starts.push_back(start);
    const auto fitting = std::bit_floor(static_cast<std::uint64_t>(end - start));
    start += std::int64_t{1} << std::countr_zero(static_cast<std::uint64_t>(start) | fitting);
  }
  return starts;
}

int slot_of_last(Run run) { return static_cast<int>(subtrees_of(run).size()) - 1; }

std::vector<int> ranks_in_index_order(std::span<const Run> runs) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(runs); ++rank) {
    if (runs[rank].count > 0) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return runs[rank].first; });
  return ranks;
}

void require_disjoint(std::span<const Run> runs, std::string_view what,
                      std::span<const std::string> hosts) {
  const std::vector<int> ranks = ranks_in_index_order(runs);
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    const Run& earlier = runs[ranks[i - 1]];
    const Run& later = runs[ranks[i]];
    if (later.first >= earlier.first + earlier.count) continue;
    const std::array both = {std::min(ranks[i - 1], ranks[i]), std::max(ranks[i - 1], ranks[i])};
    fail(ErrorCode::mismatch,
         "{0} both have {1} {2}. A reproducible sum needs each {1} to have an index of its own.",
         describe_ranks(both, hosts), what, later.first);
  }
}

SumPlan SumPlan::by_rank(int ranks, int rank, int fan_in, std::span<const int> hosts) {
  SumPlan plan{.home = rank, .own_terms = 1};
  for (int other = 0; other < ranks; ++other) {
    plan.terms.push_back({other, 0});
    plan.starts.push_back(hosts.empty() ? spread(other, ranks) : place_by_host(hosts, other));
    // Each rank starts with a different peer.
    if (other > 0) plan.merges.push_back({rank, (rank + other) % ranks});
  }
  plan.nodes = nodes_of(plan, fan_in, hosts);
  return plan;
}

SumPlan SumPlan::by_index(std::span<const Run> runs, int rank, int fan_in,
                          std::span<const int> hosts) {
  SumPlan plan;
  for (const int holder : ranks_in_index_order(runs)) {
    int slots = 0;
    for (const std::int64_t start : subtrees_of(runs[holder])) {
      plan.starts.push_back(start);
      plan.terms.push_back({holder, slots++});
    }
    if (holder == rank) {
      plan.own_terms = slots;
      plan.home = static_cast<int>(plan.terms.size()) - 1;
    }
  }
  plan.merges = merges_of(plan.starts, plan.home);
  plan.nodes = nodes_of(plan, fan_in, hosts);
  return plan;
}

std::vector<SumPlan::Merge> SumPlan::merges_at(const TreeNode& node, int into) const {
  std::vector<std::int64_t> places;
  places.reserve(node.branches.size());
  for (const Branch branch : node.branches) places.push_back(starts[branch.first]);
  return merges_of(places, into);
}

}  // namespace lockstep::detail::inline reduce
