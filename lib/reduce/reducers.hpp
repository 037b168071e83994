#pragma once

#include "reduce/reducer.hpp"

namespace lockstep::detail::inline reduce {

/// The reducers that a replica's options and team allow, and the choice between them.
class Reducers {
 public:
  /// Collective.
  Reducers(const Model& model, const SquaredNorms& norms);

  /// Chooses how to reduce a whole step whose additions have this order.
  [[nodiscard]] Reducer& choose(const SumPlan& order) const;

  /// Collective, between steps, when an optimizer is made. An optimizer's end changes nothing here,
  /// because it is not collective and may come in the middle of a step.
  void set_sharded(bool sharded);
  /// Whether a sharded update is the faster one: then each rank updates what it has just added up.
  [[nodiscard]] bool favour_sharding() const { return shared_memory_ && !compresses(); }
  [[nodiscard]] bool sharded() const { return sharded_; }
  void add_saved_arrays(std::vector<SavedArray>& arrays) const {
    partitioned_->add_saved_arrays(arrays);
  }

 private:
  [[nodiscard]] bool compresses() const {
    return model_.team.size() > 1 && model_.options.compress != Compression::none;
  }

  const Model& model_;
  bool sharded_ = false;
  std::unique_ptr<Reducer> allreduce_, partitioned_;
  /// Null unless all ranks can address each other's sums.
  std::unique_ptr<Reducer> shared_memory_;
};

}  // namespace lockstep::detail::inline reduce
