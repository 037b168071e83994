#include "replica/compressed_sum.hpp"

#include "reduce/parcels.hpp"

namespace lockstep::detail {
namespace {

std::int64_t elements_in(const Range& slice) { return slice.bytes / size_of(f32); }
std::int64_t packets_in(const Range& slice) {
  return jobs_for(elements_in(slice), Packet::capacity);
}
Range packed(Packet* packets, const Range& slice, int rank) {
  return {packets, packets_in(slice) * std::int64_t{sizeof(Packet)}, rank};
}

}  // namespace

CompressedSum::CompressedSum(const Model& model, const History* history)
    : model_(model),
      history_(history),
      type_(model.options.compress == Compression::fp16 ? f16 : bf16) {
  const SumPlan& plan = model.plan_by_rank;
  const Junction& first = plan.junctions.front();
  std::int64_t most_packets = 0;
  std::int64_t most_collected = 0;
  for (const Bucket& bucket : model.layout.buckets()) {
    if (bucket.type != f32) continue;
    std::int64_t gathered = 0;
    for (const Range& slice : bucket.slices) gathered += packets_in(slice);
    std::int64_t sent = 0;
    std::int64_t collected = 0;
    for (const Parcel& parcel : parcels_at(plan, first, bucket.slices)) {
      (parcel.collector.rank == model.team.rank() ? collected : sent) += packets_in(parcel.range);
    }
    most_packets = std::max({most_packets, gathered, sent});
    most_collected = std::max(most_collected, collected);
  }
  Device& device = model.device();
  outgoing_ = {device, most_packets, "compression"};
  incoming_ = {device, most_collected * (std::ssize(first.branches) - 1), "compression"};
  if (model.options.error_feedback) {
    residuals_ = device.allocate(model.storage.sums().bytes, "error feedback");
  }
}

Task CompressedSum::collect(const Bucket& bucket, const Junction& junction, Stream stream) {
  const int rank = model_.team.rank();
  std::vector<Range> sends;
  std::vector<Range> receives;
  std::vector<std::pair<Range, const Packet*>> collected;
  Packet* out = outgoing_.data();
  Packet* in = incoming_.data();
  for (const auto& [range, collector, carriers] :
       parcels_at(model_.plan_by_rank, junction, bucket.slices)) {
    if (collector.rank != rank) {
      sends.push_back(pack(range, out, stream));
      sends.back().rank = collector.rank;
      out += packets_in(range);
      continue;
    }
    collected.emplace_back(range, in);
    for (const SumPlan::Term peer : carriers) {
      if (peer.rank == rank) continue;
      receives.push_back(packed(in, range, peer.rank));
      in += packets_in(range);
    }
  }
  co_await model_.team.transport().alltoall(sends, receives, stream);
  const int peers = static_cast<int>(junction.branches.size()) - 1;
  for (const auto& [slice, packets] : collected) unpack(slice, packets, peers, false, stream);
}

Task CompressedSum::gather(const Bucket& bucket, Stream stream) {
  std::vector<Range> parts;
  Packet* next = outgoing_.data();
  for (const Range& slice : bucket.slices) {
    const bool own = slice.rank == model_.team.rank();
    parts.push_back(own ? pack(slice, next, stream) : packed(next, slice, slice.rank));
    parts.back().follows = true;
    next += packets_in(slice);
  }
  co_await model_.team.transport().allgather(parts, stream);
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
    unpack(run, packets, 1, true, stream);
  }
}

Range CompressedSum::pack(const Range& slice, Packet* to, Stream stream) {
  const Compress compress{to,       as<float>(slice.data), residual_of(slice.data),
                          history_, elements_in(slice),    type_};
  model_.kernels().launch(compress, packets_in(slice), stream);
  return packed(to, slice, slice.rank);
}

void CompressedSum::unpack(const Range& slice, const Packet* from, int ranks, bool replaces,
                           Stream stream) {
  const Expand expand{as<float>(slice.data), from,    elements_in(slice), type_, ranks,
                      packets_in(slice),     replaces};
  model_.kernels().launch(expand, packets_in(slice), stream);
}

float* CompressedSum::residual_of(const void* sum) const {
  if (!residuals_) return nullptr;
  return data_of<float>(residuals_) +
         (as_const<float>(sum) - as<float>(model_.storage.sums().data));
}

void CompressedSum::add_saved_arrays(std::vector<SavedArray>& arrays) const {
  if (!residuals_) return;
  for (const TensorId id : model_.storage.parameters()) {
    const Stored& tensor = model_.storage[id];
    if (tensor.spec->type == f64) continue;
    arrays.push_back({.group = "error_feedback",
                      .name = tensor.spec->name,
                      .shape = {tensor.count},
                      .distribution = Distribution::per_rank,
                      .extents = {{0, tensor.count, residual_of(tensor.sum)}},
                      .optional = true});
  }
}

}  // namespace lockstep::detail
