#pragma once

#include "base/saveable.hpp"
#include "replica/model.hpp"

namespace lockstep::detail {

/// Reduces f32 buckets with 16 bits on the wire and f32 sums: ranks send packed slices to the ranks
/// that collect them, and an owner packs the result. So a value is rounded twice on any number of
/// ranks.
class CompressedSum {
 public:
  CompressedSum(const Model& model, const History* history);

  /// Collective over a junction of the first stage. Leaves its sum in the slices that this rank
  /// collects there.
  Task collect(const Bucket& bucket, const Junction& junction, Stream stream);
  /// Collective. Gives every rank, its owner included, the same rounded copy of each slice.
  Task gather(const Bucket& bucket, Stream stream);

  /// The residuals of error feedback.
  void add_saved_arrays(std::vector<SavedArray>& arrays) const;

 private:
  /// Packs a slice at `to`, and returns what to send.
  Range pack(const Range& slice, Packet* to, Stream stream);
  void unpack(const Range& slice, const Packet* from, int ranks, bool replaces, Stream stream);
  [[nodiscard]] float* residual_of(const void* sum) const;

  const Model& model_;
  const History* history_;
  DType type_;
  DeviceArray<Packet> outgoing_, incoming_;
  Memory residuals_;  ///< Laid out as the sums are.
};

}  // namespace lockstep::detail
