#include "model/layout.hpp"

#include <numeric>

#include "base/settings.hpp"

namespace lockstep::detail::inline model {

Layout::Layout(const Storage& storage, std::int64_t bucket_bytes, int ranks)
    : storage_(storage), first_blocks_(storage.size()) {
  cut_blocks();
  cut_buckets(bucket_bytes);
  assign_owners(ranks);
  for (Bucket& bucket : buckets_) {
    bucket.ranges = ranges_in(bucket, Array::sums, false);
    bucket.slices = ranges_in(bucket, Array::sums, true);
  }
  const Range statistics = {.data = storage.statistics().entries,
                            .bytes = StepStatistics::size_for(storage.size()) * size_of(f64),
                            .shared = storage.sums().shared};
  statistics_ = {
      .type = f64, .ranges = {statistics}, .slices = even_slices(statistics, f64, ranks)};
}

void Layout::cut_blocks() {
  for (const TensorId id : storage_.parameters()) {
    const Stored& tensor = storage_[id];
    const DType type = tensor.spec->gradient_type;
    first_blocks_[id] = std::ssize(blocks_);
    for (std::int64_t first = 0; first < tensor.count; first += block_elements) {
      blocks_.push_back({.gradient = advance(tensor.gradient, first * size_of(type)),
                         .sum = advance(tensor.sum, first * size_of(wide_type(type))),
                         .count = static_cast<int>(std::min(block_elements, tensor.count - first)),
                         .tensor = id,
                         .owner = 0,
                         .type = type});
    }
  }
}

void Layout::cut_buckets(std::int64_t bucket_bytes) {
  for (std::int64_t index = std::ssize(blocks_) - 1; index >= 0; --index) {
    const Block& block = blocks_[index];
    const DType type = wide_type(block.type);
    const std::int64_t bytes = block.count * size_of(type);
    // A small first bucket starts the communication early.
    const std::int64_t capacity = buckets_.size() == 1 ? std::min(bucket_bytes, mib) : bucket_bytes;
    if (buckets_.empty() || buckets_.back().type != type ||
        buckets_.back().bytes + bytes > capacity) {
      buckets_.push_back({.type = type, .end_block = index + 1});
    }
    Bucket& bucket = buckets_.back();
    bucket.first_block = index;
    bucket.bytes += bytes;
    if (bucket.tensors.empty() || bucket.tensors.back() != block.tensor) {
      bucket.tensors.push_back(block.tensor);
    }
  }
  std::ranges::stable_sort(buckets_, std::greater(),
                           [](const Bucket& bucket) { return bucket.tensors.back(); });
}

// Each rank takes a run of each bucket, so that all share the work on it. What one bucket leaves
// uneven the next makes up, so that the totals differ by about a block.
void Layout::assign_owners(int ranks) {
  std::vector<std::int64_t> held(ranks);
  std::int64_t total = 0;
  for (const Bucket& bucket : buckets_) {
    total += bucket.bytes;
    std::int64_t for_the_rest = total;
    std::int64_t index = bucket.first_block;
    for (int rank = 0; index < bucket.end_block; ++rank) {
      const std::int64_t fair = for_the_rest / (ranks - rank);
      for (; index < bucket.end_block; ++index) {
        const std::int64_t bytes = blocks_[index].count * size_of(bucket.type);
        if (held[rank] + (bytes / 2) > fair) break;
        blocks_[index].owner = rank;
        held[rank] += bytes;
      }
      for_the_rest -= held[rank];
    }
  }
}

std::vector<Range> Layout::value_slices(const Bucket& bucket) const {
  return ranges_in(bucket, Array::values, true);
}

std::vector<Range> Layout::ranges_in(const Bucket& bucket, Array array, bool by_owner) const {
  const bool sums = array == Array::sums;
  const bool shared = sums ? storage_.sums_shared() : storage_.values_shared();
  std::vector<Range> ranges;
  for (std::int64_t index = bucket.first_block; index < bucket.end_block; ++index) {
    const Block& block = blocks_[index];
    const Stored& tensor = storage_[block.tensor];
    const std::int64_t element = size_of(sums ? bucket.type : tensor.spec->type);
    const std::int64_t first = first_element(index);
    std::byte* const start = advance(sums ? tensor.sum : tensor.values, first * element);
    const int owner = by_owner ? block.owner : 0;
    const bool follows = first > 0 || (sums ? tensor.sum_follows : tensor.values_follow);
    if (ranges.empty() || !follows || ranges.back().rank != owner) {
      ranges.push_back({start, 0, owner, shared, follows});
    }
    ranges.back().bytes = start + (block.count * element) - advance(ranges.back().data, 0);
  }
  return ranges;
}

}  // namespace lockstep::detail::inline model
