#pragma once

#include "reduce/compression_kernels.hpp"
#include "reduce/partitioned_reducer.hpp"

namespace lockstep::detail::inline reduce {

/// Sends f32 buckets in 16 bits and adds them in f32. Ranks send packed slices to the ranks that
/// add them up, and an owner packs the result. So a value is rounded twice on any number of ranks.
class CompressedReducer final : public PartitionedReducer {
 public:
  explicit CompressedReducer(const ReducerParts& parts);

  void reserve(bool sharded) override;
  Task start(const ReducePlan& plan) override;
  void forget_gradients() override;
  Task reduce(const Bucket& bucket, const ReducePlan& plan, Stream stream) override;
  [[nodiscard]] std::int64_t bytes_sent(const Bucket& bucket) const override {
    return bucket.type == f32 ? bucket.bytes / 2 : bucket.bytes;
  }
  /// The residuals of error feedback.
  void add_saved_arrays(std::vector<SavedArray>& arrays) const override;

 private:
  /// Leaves the sum of a node of the first stage in the slices that this rank receives there.
  Task reduce_scatter_packed(const Bucket& bucket, const TreeNode& node, Stream stream);
  /// Gives every rank, its owner included, the same rounded copy of each slice.
  Task allgather_packed(const Bucket& bucket, Stream stream);
  /// Packs a slice at `to`, and returns what to send.
  Range pack(const Bucket& bucket, const Range& slice, Packet* to, Stream stream);
  void unpack(const Range& slice, const Packet* from, int ranks, Decompress::Mode mode,
              Stream stream);
  [[nodiscard]] std::int64_t residual_bytes() const;
  [[nodiscard]] float* residuals_at(std::int64_t offset) const;

  DType type_;
  DeviceArray<Packet> outgoing_, incoming_;
  Memory residuals_;  ///< Laid out as a wide array.
};

}  // namespace lockstep::detail::inline reduce
