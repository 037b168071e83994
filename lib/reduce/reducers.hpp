#pragma once

#include "reduce/shared_memory_reducer.hpp"

namespace lockstep::detail::inline reduce {

/// The reducers that a replica's options and team allow, and the choice between them.
class Reducers {
 public:
  /// Collective.
  explicit Reducers(const ReducerParts& parts);

  /// Chooses how to reduce a whole step.
  [[nodiscard]] Reducer& choose() const;
  /// Collective, once a step, before the choice is used. Takes the memory that the step needs.
  /// If that is more shared memory than there is, the choice changes for good.
  Task settle(const Contribution& own);

  /// Collective, between steps, when an optimizer is made. An optimizer's end changes nothing here,
  /// because it is not collective and may come in the middle of a step.
  void set_sharded(bool sharded);
  /// Whether a sharded update is the faster one: then each rank updates what it has just added up.
  [[nodiscard]] bool favour_sharding() const { return shared_memory_ != nullptr; }
  [[nodiscard]] bool sharded() const { return sharded_; }
  void add_saved_arrays(std::vector<SavedArray>& arrays) const {
    partitioned_->add_saved_arrays(arrays);
  }
  void forget_gradients() { partitioned_->forget_gradients(); }

 private:
  [[nodiscard]] bool compresses() const {
    return model_.team.size() > 1 && model_.options.compress != Compression::none;
  }
  [[nodiscard]] bool can_share_memory(const SquaredNorms& norms) const;
  void reserve();

  const Model& model_;
  Accumulator& accumulator_;
  SumMemory& sums_;
  bool sharded_ = false;
  bool reserved_ = false;  ///< Whether the chosen reducer has its memory.
  std::unique_ptr<Reducer> allreduce_, partitioned_;
  /// Null unless all ranks can address each other's sums.
  std::unique_ptr<SharedMemoryReducer> shared_memory_;
};

}  // namespace lockstep::detail::inline reduce
