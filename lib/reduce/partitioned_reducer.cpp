#include "reduce/partitioned_reducer.hpp"

#include <set>

#include "reduce/ordered/tree_messages.hpp"

namespace lockstep::detail::inline reduce {

void PartitionedReducer::reserve(bool /*sharded*/) {
  if (scratch_.size() > 0) return;
  // On the host, rounds that fit the cache beat fewer rounds.
  const std::int64_t most = model.device().space() == Space::host ? 4 * mib : 32 * mib;
  const std::int64_t wanted = std::min(2 * model.blocks.size() * checksum_block_bytes, most);
  const TeamState& team = model.team;
  const std::int64_t bytes =
      OrderedReduceScatter::scratch_bytes(team.size(), team.settings().fan_in, wanted);
  scratch_ = {model.device(), bytes, "reduction"};
}

// A connection can take hundreds of MiB of a GPU, so only the pairs that exchange a slice get one.
// On several nodes or beyond `fan_in` ranks, the pairs of a reproducible sum depend on which rank
// has which grains. A step that needs others makes them.
void PartitionedReducer::connect() {
  if (std::exchange(connected_, true)) return;
  const int rank = model.team.rank();
  std::set<int> to;
  std::set<int> from;
  const auto add_peers = [&](const Bucket& bucket) {
    for (const TreeNode& node : by_rank.nodes) {
      for (const auto& [range, receiver, senders] :
           messages_at(by_rank, node, sums.slices(bucket))) {
        for (const SumPlan::Term sender : senders) {
          if (sender.rank == rank && receiver.rank != rank) to.insert(receiver.rank);
          if (sender.rank != rank && receiver.rank == rank) from.insert(sender.rank);
        }
      }
    }
  };
  std::ranges::for_each(model.layout.buckets(), add_peers);
  if (model.options.reproducible) add_peers(model.layout.statistics());
  const std::vector<int> receivers(to.begin(), to.end());
  const std::vector<int> senders(from.begin(), from.end());
  model.team.monitor().run(transport.connect(receivers, senders));
}

Task PartitionedReducer::reduce_scatter(const Bucket& bucket, const ReducePlan& plan,
                                        std::span<const TreeNode> nodes, Stream stream) {
  const OrderedReduceScatter sum{transport, model.kernels(), scratch_.span(), model.team.rank()};
  const PartialSums terms = sums.partial_sums(bucket);
  co_await sum.run(plan.order, nodes, terms, sums.slices(bucket), bucket.type, stream);
}

Task PartitionedReducer::reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) {
  co_await reduce_scatter(bucket, plan, plan.order.nodes, stream);
  if (!plan.sharded) co_await transport.allgather(sums.slices(bucket), stream);
}

Task PartitionedReducer::complete(Goal goal, const ReducePlan& plan, Stream stream) {
  const Bucket& statistics = model.layout.statistics();
  if (model.options.reproducible) {
    co_await reduce_scatter(statistics, plan, plan.order.nodes, stream);
    co_await transport.allgather(sums.slices(statistics), stream);
  } else {
    co_await transport.allreduce(sums.ranges(statistics), f64, Op::sum, stream);
  }
  if (plan.sharded && !is_sharded(goal)) {
    for (const Bucket& bucket : model.layout.buckets()) {
      if (!model.all_frozen(bucket)) co_await transport.allgather(sums.slices(bucket), stream);
    }
  }
  model.launch_on_blocks(norms.kernel(0, sums.results(), goal), stream);
  // Each squared norm is nonzero on one rank at most, so the order of this sum does not matter.
  if (is_sharded(goal)) co_await norms.allreduce(stream);
}

}  // namespace lockstep::detail::inline reduce
