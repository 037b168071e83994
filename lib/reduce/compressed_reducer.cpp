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

CompressedReducer::CompressedReducer(const ReducerParts& parts)
    : PartitionedReducer(parts), type_(model.options.compress == Compression::fp16 ? f16 : bf16) {
  if (!model.options.error_feedback) return;
  residuals_ = model.device().allocate(residual_bytes(), "error feedback");
}

std::int64_t CompressedReducer::residual_bytes() const {
  return model.layout.wide_bytes({0, model.blocks.size()});
}

void CompressedReducer::reserve(bool sharded) {
  const auto is_f64 = [](const Bucket& bucket) { return bucket.type == f64; };
  if (by_rank.nodes.back().stage > 0 ||
      (sharded && std::ranges::any_of(model.layout.buckets(), is_f64)))
    PartitionedReducer::reserve(sharded);
  if (outgoing_.size() > 0) return;

  const TreeNode& first = by_rank.nodes.front();
  std::int64_t most_packets = 0;
  std::int64_t most_received = 0;
  for (const Bucket& bucket : model.layout.buckets()) {
    if (bucket.type != f32) continue;
    std::int64_t gathered = 0;
    for (const Range& slice : sums.slices(bucket)) gathered += packets_in(slice);
    std::int64_t sent = 0;
    std::int64_t received = 0;
    for (const TreeMessage& message : messages_at(by_rank, first, sums.slices(bucket))) {
      (message.receiver.rank == model.team.rank() ? received : sent) += packets_in(message.range);
    }
    most_packets = std::max({most_packets, gathered, sent});
    most_received = std::max(most_received, received);
  }
  Device& device = model.device();
  outgoing_ = {device, most_packets, "compression"};
  incoming_ = {device, most_received * (std::ssize(first.branches) - 1), "compression"};
}

Task CompressedReducer::start(const ReducePlan& /*plan*/) {
  if (!residuals_) return {};
  for (const Bucket& bucket : model.layout.buckets()) {
    if (bucket.type != f32 || !model.all_frozen(bucket)) continue;
    const std::int64_t count = bucket.bytes / size_of(f32);
    model.kernels().launch(DropResiduals{residuals_at(bucket.offset), model.history.data(), count},
                           jobs_for(count, block_elements), model.stream());
  }
  return {};
}

void CompressedReducer::forget_gradients() {
  if (residuals_) model.device().zero(residuals_.get(), residual_bytes(), model.stream());
}

Task CompressedReducer::reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) {
  std::span<const TreeNode> nodes = plan.order.nodes;
  if (bucket.type != f32) {
    Task whole = plan.sharded
                     ? reduce_scatter(bucket, plan, nodes, stream)
                     : transport.allreduce(sums.ranges(bucket), bucket.type, Op::sum, stream);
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
  for (const auto& [range, receiver, senders] : messages_at(by_rank, node, sums.slices(bucket))) {
    if (receiver.rank != rank) {
      sends.push_back(pack(bucket, range, out, stream));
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
  for (const Range& slice : sums.slices(bucket)) {
    const bool own = slice.rank == model.team.rank();
    parts.push_back(own ? pack(bucket, slice, next, stream) : packed(next, slice, slice.rank));
    parts.back().follows = true;
    next += packets_in(slice);
  }
  co_await transport.allgather(parts, stream);
  for (std::size_t i = 0; i < parts.size();) {
    const Packet* const packets = as<Packet>(parts[i].data);
    Range run = sums.slices(bucket)[i];
    // Slices that fill their last packet are unpacked in one launch with the next.
    for (++i; i < parts.size(); ++i) {
      const Range& slice = sums.slices(bucket)[i];
      if (elements_in(run) % Packet::capacity != 0 || slice.data != advance(run.data, run.bytes))
        break;
      run.bytes += slice.bytes;
    }
    unpack(run, packets, 1, Decompress::replace, stream);
  }
}

Range CompressedReducer::pack(const Bucket& bucket, const Range& slice, Packet* to, Stream stream) {
  const std::int64_t within = advance(slice.data, 0) - advance(sums.ranges(bucket).front().data, 0);
  const Compress compress{to,
                          as<float>(slice.data),
                          residuals_at(bucket.offset + within),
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

float* CompressedReducer::residuals_at(std::int64_t offset) const {
  return residuals_ ? as<float>(residuals_.get() + offset) : nullptr;
}

void CompressedReducer::add_saved_arrays(std::vector<SavedArray>& arrays) const {
  if (!residuals_) return;
  for (const TensorId id : model.storage.parameters()) {
    const Stored& tensor = model.storage[id];
    if (tensor.spec->type == f64) continue;
    arrays.push_back(
        {.group = "error_feedback",
         .name = tensor.spec->name,
         .shape = {tensor.count},
         .distribution = Distribution::per_rank,
         .extents = {{0, tensor.count, residuals_at(model.layout.block_at(id, 0).offset)}},
         .optional = true});
  }
}

}  // namespace lockstep::detail::inline reduce
