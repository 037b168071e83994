// The order of a reproducible sum: a binary tree over the terms' indices, in which terms 2k and
// 2k + 1 are added first, then pairs of those sums, and so on. A missing term is left out. The tree
// depends on the indices alone, so it does not matter which rank adds what.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reduce/ordered/tree_nodes.hpp"

namespace lockstep::detail::inline reduce {

/// The consecutive indices that one rank holds.
struct Run {
  static constexpr std::int64_t max_index = std::int64_t{1} << 62;
  std::int64_t first = 0;
  std::int64_t count = 0;

  bool operator==(const Run&) const = default;
};

/// The first index of each of the fewest complete subtrees that make up a run. There are at most
/// 2 log2(count) + 1, and a rank keeps one partial sum for each.
std::vector<std::int64_t> subtrees_of(Run run);

/// A rank's partial sums fill slots from 0. This is the slot of the one that has a run's last term.
int slot_of_last(Run run);

/// Leaves out the ranks that hold nothing.
std::vector<int> ranks_in_index_order(std::span<const Run> runs);

/// Refuses runs that overlap, naming their ranks. `what` is what they number, such as "grain".
void require_disjoint(std::span<const Run> runs, std::string_view what,
                      std::span<const std::string> hosts);

/// How one rank adds up all ranks' partial sums.
struct SumPlan {
  struct Term {
    int rank;
    int slot;  ///< Its place among that rank's partial sums.

    bool operator==(const Term&) const = default;
  };
  /// Adds one of `terms` to another.
  struct Merge {
    int into;
    int from;
  };

  /// One term a rank, in any fixed order. `hosts` numbers each rank's host, in ascending order, so
  /// that a host's ranks add up their terms before any leave it. It may be empty.
  static SumPlan by_rank(int ranks, int rank, int fan_in, std::span<const int> hosts = {});
  /// The tree over all ranks' runs, which are disjoint.
  static SumPlan by_index(std::span<const Run> runs, int rank, int fan_in,
                          std::span<const int> hosts = {});

  /// The merges of a node's branches, by their places in it, that end in branch `into`.
  [[nodiscard]] std::vector<Merge> merges_at(const TreeNode& node, int into) const;

  std::vector<Term> terms;
  std::vector<std::int64_t> starts;  ///< Each term's place in the tree.
  int home = 0;                      ///< This rank's last term, if it has any.
  int own_terms = 0;                 ///< This rank's.
  /// For a rank that can read every term: the whole sum, which ends in `home`.
  std::vector<Merge> merges;
  /// For ranks that send their terms.
  std::vector<TreeNode> nodes;
};

}  // namespace lockstep::detail::inline reduce
