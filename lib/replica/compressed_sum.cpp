#include "replica/compressed_sum.hpp"

#include "team/slice_sum.hpp"

namespace lockstep::detail {
namespace {

// The sums are in one allocation, so a rank owns at most one range of a bucket.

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
  std::int64_t bucket_packets = 0;
  std::int64_t slice_packets = 0;
  for (const Bucket& bucket : model.layout.buckets()) {
    if (bucket.type != f32) continue;
    std::int64_t packets = 0;
    for (const Range& slice : bucket.slices) {
      packets += packets_in(slice);
      slice_packets = std::max(slice_packets, packets_in(slice));
    }
    bucket_packets = std::max(bucket_packets, packets);
  }
  Device& device = model.device();
  outgoing_ = {device, bucket_packets, "compression"};
  incoming_ = {device, slice_packets * (model.team.size() - 1), "compression"};
  if (model.options.error_feedback) {
    residuals_ = device.allocate(model.storage.sums().bytes, "error feedback");
  }
}

Task CompressedSum::scatter(const Bucket& bucket, Stream stream) {
  const TeamState& team = model_.team;
  std::vector<Range> sends;
  std::vector<Range> receives;
  Packet* next = outgoing_.data();
  for (const Range& slice : bucket.slices) {
    if (slice.rank != team.rank()) {
      sends.push_back(pack(slice, next, stream));
      next += packets_in(slice);
      continue;
    }
    for (int peer = 0; peer < team.size(); ++peer) {
      Packet* const to = incoming_.data() + (std::ssize(receives) * packets_in(slice));
      if (peer != team.rank()) receives.push_back(packed(to, slice, peer));
    }
  }
  co_await team.transport().exchange(sends, receives, stream);
  for (const Range& slice : slices_of(bucket.slices, team.rank())) {
    unpack(slice, incoming_.data(), team.size() - 1, false, stream);
  }
}

Task CompressedSum::gather(const Bucket& bucket, Stream stream) {
  std::vector<Range> parts;
  Packet* next = outgoing_.data();
  for (const Range& slice : bucket.slices) {
    const bool own = slice.rank == model_.team.rank();
    parts.push_back(own ? pack(slice, next, stream) : packed(next, slice, slice.rank));
    next += packets_in(slice);
  }
  co_await model_.team.transport().broadcast(parts, stream);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    unpack(bucket.slices[i], as<Packet>(parts[i].data), 1, true, stream);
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
