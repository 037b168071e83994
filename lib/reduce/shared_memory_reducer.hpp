#pragma once

#include "reduce/peer_sum.hpp"
#include "reduce/reducer.hpp"

namespace lockstep::detail::inline reduce {

/// Reduces within one node, with no copy. Each rank adds up its own blocks straight from its peers'
/// gradients and partial sums, takes their norm, and writes them back, all while they are in its
/// cache. It applies the peers' weights and widens their gradients as it reads them.
class SharedMemoryReducer final : public Reducer {
 public:
  /// Collective.
  explicit SharedMemoryReducer(const ReducerParts& parts);

  /// Collective, before anything else in a step. Tells the peers where this rank's grains will be,
  /// and moves partial sums to shared memory if they are not there yet.
  Task exchange_offers(const Contribution& own);
  /// False on all ranks if there was too little shared memory for something.
  [[nodiscard]] bool usable() const;

  [[nodiscard]] ReduceMethod method() const override { return ReduceMethod::shared_memory; }
  void load(const Bucket& bucket, const Contribution& own, Stream stream) override;
  /// Nothing is gained by starting early, because the cores that compute are the ones that add.
  Task reduce(const Bucket& /*bucket*/, const ReducePlan& /*plan*/, Stream /*stream*/) override {
    return {};
  }
  Task complete(Goal goal, const ReducePlan& plan, Stream stream) override;
  [[nodiscard]] SumState state_after(Goal goal) const override {
    return {.unscaled = unscales(goal), .others_cleared = is_sharded(goal)};
  }

 private:
  /// One of this rank's shared allocations, in which each peer has a counterpart of every place.
  struct SharedArray {
    std::byte* own = nullptr;
    std::ptrdiff_t stride = 0;  ///< From one rank's to the next rank's.
  };

  [[nodiscard]] SharedArray shared(void* own) const;
  [[nodiscard]] std::byte* on_rank(int rank, const SharedArray& array, void* place) const;
  void write_to_peers(const SharedArray& array, void* place, std::int64_t bytes) const;
  void sum_statistics(const SumPlan& order) const;
  void sum_blocks(const SumPlan& order, Goal goal) const;
  void sum_block(const Block& block, const PeerSum& sum, Goal goal) const;

  SharedMemory& memory_;
  Allocation own_offer_;
  std::vector<Offer> offers_;  ///< Of each rank, in this step.
  int slots_needed_ = 0;
  bool lacks_slots_ = false;
  SharedArray gradients_, squares_, results_;
  std::vector<SharedArray> slots_;
};

}  // namespace lockstep::detail::inline reduce
