#pragma once

#include "model/block.hpp"
#include "model/storage.hpp"

namespace lockstep::detail::inline model {

/// Consecutive blocks, from `first` to `end` - 1.
struct BlockRange {
  std::int64_t first = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - first; }
};

/// Consecutive blocks of one section that are reduced together.
struct Bucket {
  std::size_t index = 0;  ///< Among the buckets. The statistics come after the last.
  DType type = f32;       ///< In which the ranks add it up.
  BlockRange blocks = {};
  std::int64_t bytes = 0;
  std::int64_t offset = 0;             ///< That of its first block.
  std::vector<TensorId> tensors = {};  ///< All that have a block in it.
  bool staged = false;
  bool has_partial_sums = false;
  bool paged = false;
};

/// Cuts a replica's parameters into blocks and buckets, and gives each block an owner. It is the
/// same on every rank, and its blocks do not depend on the ranks or on the size of the buckets.
class Layout {
 public:
  Layout(const Storage& storage, std::int64_t bucket_bytes, int ranks);

  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  /// The one that holds an element of a parameter.
  [[nodiscard]] const Block& block_at(TensorId id, std::int64_t element) const {
    return blocks_[first_blocks_[id] + (element / block_elements)];
  }
  /// In the order in which they leave: the last tensors, whose gradients come first, first.
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }
  /// The statistics, as a bucket without blocks. Its `offset` follows the partial sums of blocks.
  [[nodiscard]] const Bucket& statistics() const { return statistics_; }

  /// Both start at the first block.
  [[nodiscard]] BlockRange staged() const { return staged_; }
  [[nodiscard]] BlockRange with_partial_sums() const { return with_partial_sums_; }
  /// The size of those blocks in the wide type, with their padding.
  [[nodiscard]] std::int64_t wide_bytes(BlockRange blocks) const;
  /// The size of a rank's staged blocks in the wide type.
  [[nodiscard]] std::int64_t shard_bytes(int rank) const { return shard_bytes_[rank]; }

  /// One of the arrays that have a place for each element of a bucket.
  struct Array {
    enum Kind { values, gradients, wide } kind;
    std::byte* first = nullptr;  ///< For a wide one: the place of the bucket's first block.
    bool shared = false;         ///< Likewise.
  };
  /// The bucket's part of that array, in as few ranges as can be.
  [[nodiscard]] std::vector<Range> ranges(const Bucket& bucket, Array array) const;
  /// The same, by the ranks that own them, in ascending order.
  [[nodiscard]] std::vector<Range> slices(const Bucket& bucket, Array array) const;

 private:
  BlockRange cut_blocks(const Section& section);
  void cut_buckets(const Section& section, BlockRange blocks, std::int64_t bucket_bytes);
  void assign_owners();
  void assign_pages(const Bucket& bucket);
  [[nodiscard]] Range range_of(const Block& block, const Bucket& bucket, Array array) const;
  [[nodiscard]] std::vector<Range> join(const Bucket& bucket, Array array, bool by_owner) const;

  const Storage& storage_;
  int ranks_;
  std::vector<Block> blocks_;
  std::vector<std::int64_t> first_blocks_;
  std::vector<Bucket> buckets_;
  Bucket statistics_;
  BlockRange staged_, with_partial_sums_;
  std::vector<std::int64_t> shard_bytes_;
};

}  // namespace lockstep::detail::inline model
