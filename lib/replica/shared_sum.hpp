#pragma once

#include "reduce/sum_tree.hpp"
#include "replica/accounts.hpp"

namespace lockstep::detail {

/// What a reduction is to leave behind.
enum class Goal {
  gradients,  ///< On every rank, every sum, unscaled for the caller.
  sums,       ///< On every rank, every sum, for the optimizer.
  shard,      ///< On each rank, the sums that it owns.
};

/// Reduces within one node, with no copy: each rank adds up its own blocks straight from its peers'
/// sums, measures them, and hands them back, all while they are in its cache.
class SharedSum {
 public:
  SharedSum(const Model& model, const Accounts& accounts, SharedMemory& memory);

  /// Collective. Reduces the ledger and the blocks, and leaves every square on every rank. The plan
  /// has at most one term a rank. For `Goal::shard`, the sums that a rank does not own end as
  /// zeros.
  Task run(const SumPlan& plan, Goal goal);

 private:
  void add_up(const SumPlan& plan, void* sums, std::int64_t count, DType type, bool takes);
  void hand_out(const void* sums, std::int64_t bytes) const;
  [[nodiscard]] std::byte* on_rank(int rank, const void* sums) const;

  const Model& model_;
  const Accounts& accounts_;
  SharedMemory& memory_;
  std::vector<std::byte*> sums_, squares_;  ///< Of each rank.
  std::vector<Addition> additions_;
};

}  // namespace lockstep::detail
