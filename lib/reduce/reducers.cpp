#include "reduce/reducers.hpp"

#include "reduce/compressed_reducer.hpp"
#include "reduce/host_allreduce_reducer.hpp"

namespace lockstep::detail::inline reduce {
namespace {

/// Below a few pieces, the sums are still in cache at the end of the step. A 16-bit sum is not
/// unscaled on its way, since that would round it once more.
bool pays_to_finish_on_the_way(const Model& model) {
  const auto has_16_bits = [](const Bucket& bucket) { return is_16_bit_float(bucket.type); };
  return model.team.size() > 1 && model.device().space() == Space::host &&
         model.layout.wide_bytes({0, model.blocks.size()}) >
             4 * model.team.settings().piece_bytes &&
         std::ranges::none_of(model.layout.buckets(), has_16_bits);
}

}  // namespace

Reducers::Reducers(const ReducerParts& parts)
    : model_(parts.model), accumulator_(parts.accumulator), sums_(parts.sums) {
  TeamState& team = model_.team;
  if (can_share_memory(parts.norms)) shared_memory_ = std::make_unique<SharedMemoryReducer>(parts);
  team.agreement().agree([&] {
    allreduce_ = pays_to_finish_on_the_way(model_) ? std::make_unique<HostAllreduceReducer>(parts)
                                                   : std::make_unique<AllreduceReducer>(parts);
    if (compresses()) {
      partitioned_ = std::make_unique<CompressedReducer>(parts);
    } else if (team.transport().kind() == TransportKind::nccl && !model_.options.reproducible) {
      partitioned_ = std::make_unique<NativePartitionedReducer>(parts);
    } else {
      partitioned_ = std::make_unique<PartitionedReducer>(parts);
    }
  });
  set_sharded(false);
}

// A staged gradient may be in private memory, since its rank can move it to a partial sum.
bool Reducers::can_share_memory(const SquaredNorms& norms) const {
  const Storage& storage = model_.storage;
  const auto is_private = [&](TensorId id) {
    return storage[id].spec->gradient && !storage[id].staged;
  };
  return model_.team.size() > 1 && model_.team.shared_memory() != nullptr && !compresses() &&
         storage.gradients().shared && norms.of_blocks().shared &&
         std::ranges::none_of(storage.parameters(), is_private);
}

Reducer& Reducers::choose() const {
  if (shared_memory_) return *shared_memory_;
  if (sharded_ || compresses() || model_.options.reproducible) return *partitioned_;
  return *allreduce_;
}

void Reducers::reserve() {
  if (shared_memory_ || reserved_) return;
  sums_.reserve_operands();
  choose().reserve(sharded_);
  reserved_ = true;
}

Task Reducers::settle(const Contribution& own) {
  reserve();
  if (!shared_memory_) co_return;
  co_await shared_memory_->exchange_offers(own);
  if (shared_memory_->usable()) co_return;
  shared_memory_.reset();
  reserve();
}

void Reducers::set_sharded(bool sharded) {
  if (accumulator_.has_graphs()) sums_.never_free();
  sums_.arrange(sharded);
  reserved_ = false;
  sharded_ = sharded;
  if (model_.team.size() == 1) return;
  if (shared_memory_ && !shared_memory_->usable()) shared_memory_.reset();
  model_.team.agreement().agree([&] { reserve(); });
  choose().connect();
}

}  // namespace lockstep::detail::inline reduce
