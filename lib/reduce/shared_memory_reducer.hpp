#pragma once

#include "reduce/reducer.hpp"

namespace lockstep::detail::inline reduce {

/// Reduces within one node, with no copy. Each rank adds up its own blocks straight from its peers'
/// sums, takes their norm, and writes them back, all while they are in its cache. The plan must
/// have at most one term a rank.
class SharedMemoryReducer final : public Reducer {
 public:
  SharedMemoryReducer(const Model& model, const SquaredNorms& norms, SharedMemory& memory);

  [[nodiscard]] ReduceMethod method() const override { return ReduceMethod::shared_memory; }
  /// Nothing is gained by starting early, because the cores that compute are the ones that add.
  Task reduce(const Bucket& /*bucket*/, const ReducePlan& /*plan*/, Stream /*stream*/) override {
    return {};
  }
  Task complete(Goal goal, const ReducePlan& plan, Stream stream) override;
  [[nodiscard]] SumState state_after(Goal goal) const override {
    return {.unscaled = goal == Goal::gradients, .others_cleared = goal == Goal::shard};
  }

 private:
  /// Adds the peers' counterparts of `sums` into it, each by an addition of this `kind`.
  void add_up(const SumPlan& plan, void* sums, std::int64_t count, DType type, Addition::Kind kind);
  void write_to_peers(const void* sums, std::int64_t bytes) const;
  [[nodiscard]] std::byte* on_rank(int rank, const void* sums) const;

  SharedMemory& memory_;
  std::vector<std::byte*> sums_, squares_;  ///< Of each rank.
  std::vector<Addition> additions_;
};

}  // namespace lockstep::detail::inline reduce
