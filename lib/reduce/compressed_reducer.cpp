#include "reduce/compressed_reducer.hpp"

#include "reduce/ordered/tree_messages.hpp"

namespace lockstep::detail::inline reduce {
namespace {

std::int64_t elements_in(const Range& slice) { return slice.bytes / size_of(f32); }
std::int64_t packets_in(const Range& slice) {
  return jobs_for(elements_in(slice), Packet::capacity);
}
Range packed(Packet* packets, const Range& slice, int rank) {
  return {packets, packets_in(slice) * std::int64_t{sizeof(Packet)}, rank};
}

}  // namespace

CompressedReducer::CompressedReducer(const Model& model, const SquaredNorms& norms)
    : PartitionedReducer(model, norms),
      type_(model.options.compress == Compression::fp16 ? f16 : bf16) {
  const TreeNode& first = by_rank.nodes.front();
  std::int64_t most_packets = 0;
  std::int64_t most_received = 0;
  for (const Bucket& bucket : model.layout.buckets()) {
    if (bucket.type != f32) continue;
    std::int64_t gathered = 0;
    for (const Range& slice : bucket.slices) gathered += packets_in(slice);
    std::int64_t sent = 0;
    std::int64_t received = 0;
    for (const TreeMessage& message : messages_at(by_rank, first, bucket.slices)) {
      (message.receiver.rank == model.team.rank() ? received : sent) += packets_in(message.range);
    }
    most_packets = std::max({most_packets, gathered, sent});
    most_received = std::max(most_received, received);
  }
  Device& device = model.device();
  outgoing_ = {device, most_packets, "compression"};
  incoming_ = {device, most_received * (std::ssize(first.branches) - 1), "compression"};
  if (model.options.error_feedback) {
    residuals_ = device.allocate(model.storage.sums().bytes, "error feedback");
  }
}

void CompressedReducer::prepare(bool sharded) {
  if (sharded || model.team.size() > model.team.settings().fan_in) allocate_scratch();
  connect();
}

Task CompressedReducer::reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) {
  std::span<const TreeNode> nodes = plan.order.nodes;
  if (bucket.type != f32) {
    Task whole = plan.sharded ? reduce_scatter(bucket, plan, nodes, stream)
                              : transport.allreduce(bucket.ranges, bucket.type, Op::sum, stream);
    co_await whole;
    co_return;
  }
  // Later stages send f32, so that nothing is rounded again. They move far less.
  if (nodes.front().stage == 0) {
    co_await reduce_scatter_packed(bucket, nodes.front(), stream);
    nodes = nodes.subspan(1);
  }
  co_await reduce_scatter(bucket, plan, nodes, stream);
  if (!plan.sharded) co_await allgather_packed(bucket, stream);
}

Task CompressedReducer::reduce_scatter_packed(const Bucket& bucket, const TreeNode& node,
                                              Stream stream) {
  const int rank = model.team.rank();
  std::vector<Range> sends;
  std::vector<Range> receives;
  std::vector<std::pair<Range, const Packet*>> received;
  Packet* out = outgoing_.data();
  Packet* in = incoming_.data();
  for (const auto& [range, receiver, senders] : messages_at(by_rank, node, bucket.slices)) {
    if (receiver.rank != rank) {
      sends.push_back(pack(range, out, stream));
      sends.back().rank = receiver.rank;
      out += packets_in(range);
      continue;
    }
    received.emplace_back(range, in);
    for (const SumPlan::Term peer : senders) {
      if (peer.rank == rank) continue;
      receives.push_back(packed(in, range, peer.rank));
      in += packets_in(range);
    }
  }
  co_await transport.alltoall(sends, receives, stream);
  const int peers = static_cast<int>(node.branches.size()) - 1;
  for (const auto& [slice, packets] : received)
    unpack(slice, packets, peers, Decompress::add, stream);
}

Task CompressedReducer::allgather_packed(const Bucket& bucket, Stream stream) {
  std::vector<Range> parts;
  Packet* next = outgoing_.data();
  for (const Range& slice : bucket.slices) {
    const bool own = slice.rank == model.team.rank();
    parts.push_back(own ? pack(slice, next, stream) : packed(next, slice, slice.rank));
    parts.back().follows = true;
    next += packets_in(slice);
  }
  co_await transport.allgather(parts, stream);
  for (std::size_t i = 0; i < parts.size();) {
    const Packet* const packets = as<Packet>(parts[i].data);
    Range run = bucket.slices[i];
    // Slices that fill their last packet are unpacked in one launch with the next.
    for (++i; i < parts.size(); ++i) {
      const Range& slice = bucket.slices[i];
      if (elements_in(run) % Packet::capacity != 0 || slice.data != advance(run.data, run.bytes))
        break;
      run.bytes += slice.bytes;
    }
    unpack(run, packets, 1, Decompress::replace, stream);
  }
}

Range CompressedReducer::pack(const Range& slice, Packet* to, Stream stream) {
  const Compress compress{to,
                          as<float>(slice.data),
                          residual_of(slice.data),
                          model.history.data(),
                          elements_in(slice),
                          type_};
  model.kernels().launch(compress, packets_in(slice), stream);
  return packed(to, slice, slice.rank);
}

void CompressedReducer::unpack(const Range& slice, const Packet* from, int ranks,
                               Decompress::Mode mode, Stream stream) {
  const Decompress decompress{as<float>(slice.data), from, elements_in(slice), type_, ranks,
                              packets_in(slice),     mode};
  model.kernels().launch(decompress, packets_in(slice), stream);
}

float* CompressedReducer::residual_of(const void* sum) const {
  if (!residuals_) return nullptr;
  return data_of<float>(residuals_) + (as_const<float>(sum) - as<float>(model.storage.sums().data));
}

void CompressedReducer::add_saved_arrays(std::vector<SavedArray>& arrays) const {
  if (!residuals_) return;
  for (const TensorId id : model.storage.parameters()) {
    const Stored& tensor = model.storage[id];
    if (tensor.spec->type == f64) continue;
    arrays.push_back({.group = "error_feedback",
                      .name = tensor.spec->name,
                      .shape = {tensor.count},
                      .distribution = Distribution::per_rank,
                      .extents = {{0, tensor.count, residual_of(tensor.sum)}},
                      .optional = true});
  }
}

}  // namespace lockstep::detail::inline reduce
