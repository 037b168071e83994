#pragma once

#include "model/block.hpp"
#include "model/storage.hpp"

namespace lockstep::detail::inline model {

/// Consecutive blocks of one wide type that are reduced together.
struct Bucket {
  DType type = f32;
  std::int64_t first_block = 0;
  std::int64_t end_block = 0;
  std::int64_t bytes = 0;
  std::vector<TensorId> tensors;  ///< All that have a block in it.
  std::vector<Range> ranges;      ///< Its sums.
  std::vector<Range> slices;      ///< The same, by the ranks that own them, in ascending order.
};

/// Cuts a replica's parameters into blocks and buckets, and gives each block an owner. It is the
/// same on every rank, and its blocks do not depend on the ranks or on the size of the buckets.
class Layout {
 public:
  Layout(const Storage& storage, std::int64_t bucket_bytes, int ranks);

  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  /// Where a block starts within its tensor.
  [[nodiscard]] std::int64_t first_element(std::int64_t block) const {
    return (block - first_blocks_[blocks_[block].tensor]) * block_elements;
  }
  /// In the order in which they leave: the last tensors, whose gradients come first, first.
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }
  /// The statistics, as a bucket without blocks.
  [[nodiscard]] const Bucket& statistics() const { return statistics_; }
  /// A bucket's values, by the ranks that own them.
  [[nodiscard]] std::vector<Range> value_slices(const Bucket& bucket) const;

 private:
  void cut_blocks();
  void cut_buckets(std::int64_t bucket_bytes);
  void assign_owners(int ranks);
  enum class Array { sums, values };
  [[nodiscard]] std::vector<Range> ranges_in(const Bucket& bucket, Array array,
                                             bool by_owner) const;

  const Storage& storage_;
  std::vector<Block> blocks_;
  std::vector<std::int64_t> first_blocks_;
  std::vector<Bucket> buckets_;
  Bucket statistics_;
};

}  // namespace lockstep::detail::inline model
