// The interface behind which gradients are summed over the ranks, and the values that cross it.
#pragma once

#include "reduce/accumulator.hpp"
#include "reduce/gradient_kernels.hpp"

namespace lockstep::detail::inline reduce {

/// What a reduction is to leave behind.
enum class Goal {
  gradients,           ///< On every rank, every sum, unscaled for the caller.
  sums,                ///< On every rank, every sum, for the optimizer.
  shard,               ///< On each rank, the sums that it owns.
  shard_of_gradients,  ///< The same, unscaled.
};
constexpr bool unscales(Goal goal) {
  return goal == Goal::gradients || goal == Goal::shard_of_gradients;
}
constexpr bool is_sharded(Goal goal) {
  return goal == Goal::shard || goal == Goal::shard_of_gradients;
}

/// What is settled before a step's first bucket leaves.
struct ReducePlan {
  const SumPlan& order;  ///< Of the additions, for a reducer that fixes it.
  double weight;         ///< Of this rank's grains.
  bool sharded;          ///< Whether only its owner is expected to need a block's sum.
};

/// The state in which a reduction has left the dense sums.
struct SumState {
  bool unscaled = false;        ///< Whether they are gradients already.
  bool others_cleared = false;  ///< Whether those that this rank does not own are zero again.
};

/// The squared norm of each block, and then of each table, on the device.
class SquaredNorms {
 public:
  /// Collective.
  SquaredNorms(const Model& model, std::int64_t tables)
      : model_(model),
        memory_(model.team.allocate((model.blocks.size() + tables + 1) * size_of(f64),
                                    "bookkeeping")) {}

  [[nodiscard]] double* data() const { return data_of<double>(memory_.memory); }
  [[nodiscard]] Range of_blocks() const {
    return {.data = data(), .bytes = model_.blocks.size() * size_of(f64), .shared = memory_.shared};
  }
  /// The kernel that fills them in from block `first` on. It needs the reduced statistics.
  [[nodiscard]] BlockNorms kernel(std::int64_t first, const Sums& sums, Goal goal) const {
    return {.blocks = model_.blocks.data() + first,
            .sums = sums,
            .squares = data() + first,
            .frozen = model_.frozen.on_device(),
            .owner = is_sharded(goal) ? model_.team.rank() : any_owner,
            .scaling = model_.scaling(),
            .unscales = unscales(goal)};
  }
  /// Collective. Gives every rank the sum of all ranks' squares of each block.
  Task allreduce(Stream stream) const {
    const Range squares = of_blocks();
    co_await model_.team.transport().allreduce(Ranges(&squares, 1), f64, Op::sum, stream);
  }

 private:
  const Model& model_;
  Allocation memory_;
};

/// What every reducer of a replica works with.
struct ReducerParts {
  const Model& model;
  Accumulator& accumulator;
  SumMemory& sums;
  const SquaredNorms& norms;
};

/// One way to sum the dense gradients and the statistics over the ranks. A step calls `start`;
/// `load` and `reduce` for each bucket that is not frozen; `load` for the statistics; and
/// `complete`. All but `load` are collective.
class Reducer {
 public:
  explicit Reducer(const ReducerParts& parts)
      : model(parts.model),
        accumulator(parts.accumulator),
        sums(parts.sums),
        norms(parts.norms),
        transport(model.team.transport()) {}
  virtual ~Reducer() = default;
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  [[nodiscard]] virtual ReduceMethod method() const = 0;
  /// Takes the memory that steps will need, once the buckets have their operands.
  virtual void reserve(bool /*sharded*/) {}
  /// Collective, after `reserve`. Makes the connections that steps will need.
  virtual void connect() {}

  virtual Task start(const ReducePlan& /*plan*/) { return {}; }
  /// Puts this rank's grains where the reducer reads them.
  virtual void load(const Bucket& bucket, const Contribution& own, Stream stream) {
    accumulator.add_last(bucket, own, stream);
  }
  virtual Task reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) = 0;
  /// Meets `goal`, and leaves the summed statistics and every block's squared norm on every rank.
  virtual Task complete(Goal goal, const ReducePlan& plan, Stream stream) = 0;
  [[nodiscard]] virtual SumState state_after(Goal goal) const { return {unscales(goal)}; }

  /// Whether `reduce` leaves this bucket for `complete`.
  [[nodiscard]] virtual bool defers(const Bucket& /*bucket*/) const { return false; }
  [[nodiscard]] virtual std::int64_t bytes_sent(const Bucket& bucket) const { return bucket.bytes; }
  /// What the reducer carries from step to step.
  virtual void add_saved_arrays(std::vector<SavedArray>& /*arrays*/) const {}
  /// Between steps. Drops whatever earlier gradients would add to later ones.
  virtual void forget_gradients() {}

 protected:
  const Model& model;
  Accumulator& accumulator;
  SumMemory& sums;
  const SquaredNorms& norms;
  Transport& transport;
};

}  // namespace lockstep::detail::inline reduce
