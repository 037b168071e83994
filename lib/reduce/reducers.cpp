#include "reduce/reducers.hpp"

#include "reduce/compressed_reducer.hpp"
#include "reduce/host_allreduce_reducer.hpp"
#include "reduce/shared_memory_reducer.hpp"

namespace lockstep::detail::inline reduce {

Reducers::Reducers(const Model& model, const SquaredNorms& norms) : model_(model) {
  TeamState& team = model.team;
  team.agreement().agree([&] {
    // Below a few pieces, the sums are still in cache at the end of the step.
    const bool leaves_cache = team.size() > 1 && model.device().space() == Space::host &&
                              model.blocks.size() > 0 &&
                              model.storage.sums().bytes > 4 * team.settings().piece_bytes;
    allreduce_ = leaves_cache ? std::make_unique<HostAllreduceReducer>(model, norms)
                              : std::make_unique<AllreduceReducer>(model, norms);
    partitioned_ = compresses() ? std::make_unique<CompressedReducer>(model, norms)
                                : std::make_unique<PartitionedReducer>(model, norms);
    if (team.size() > 1 && team.shared_memory() != nullptr && model.storage.sums_shared() &&
        norms.of_blocks().shared) {
      shared_memory_ = std::make_unique<SharedMemoryReducer>(model, norms, *team.shared_memory());
    }
  });
  set_sharded(false);
}

Reducer& Reducers::choose(const SumPlan& order) const {
  if (compresses()) return *partitioned_;
  // A rank's further partial sums are in its private memory.
  if (shared_memory_ && order.most_terms <= 1) return *shared_memory_;
  if (sharded_ || model_.options.reproducible) return *partitioned_;
  return *allreduce_;
}

void Reducers::set_sharded(bool sharded) {
  sharded_ = sharded;
  choose({.most_terms = model_.options.reproducible ? 2 : 1}).prepare(sharded);
}

}  // namespace lockstep::detail::inline reduce
