// What each rank tells rank 0 about its part of a save. Packed results can be concatenated.
#pragma once

#include <span>

#include "checkpoint/format/file.hpp"
#include "checkpoint/format/packing.hpp"
#include "checkpoint/save/copy_check.hpp"
#include "transport/mpi/comm.hpp"

namespace lockstep::detail::inline checkpoint {

class WriteResults {
 public:
  /// The checksums of the blocks that this rank has written, from block number `first`.
  void add_checksums(std::int64_t first, const std::vector<std::uint64_t>& checksums);
  /// Bytes of block number `block`, for rank 0 to write at `offset`.
  void add_fragment(std::int64_t block, std::int64_t offset, std::string_view bytes);
  /// This rank has seen a NaN or an infinity in the array with this index.
  void add_non_finite(std::int64_t array);
  void add_digest(int rank, std::int64_t array, std::uint64_t digest);
  void add_failure(int rank, const Error& error);

  [[nodiscard]] std::string take() { return packer_.take(); }

 private:
  Packer packer_;
};

/// Collective. Appends the other ranks' results to rank 0's, along a tree.
Task gather_results(const Comm& comm, std::string& results);

/// The results of all ranks, unpacked. The packed bytes must outlive it.
class MergedResults {
 public:
  /// Throws the failure of the lowest rank that had one, or an error if any block is missing.
  MergedResults(std::string_view results, std::int64_t blocks, std::span<const std::string> hosts);

  void write_fragments(const File& file) const;
  [[nodiscard]] const std::vector<std::uint64_t>& checksums() const { return checksums_; }
  [[nodiscard]] const std::set<std::int64_t>& non_finite() const { return non_finite_; }
  /// One for each rank.
  [[nodiscard]] const std::vector<Digests>& digests() const { return digests_; }

 private:
  struct Fragment {
    std::int64_t block = 0;
    std::int64_t offset = 0;
    std::string_view bytes;
  };

  void record(std::int64_t block, std::uint64_t checksum);
  void hash_fragments();

  std::vector<Fragment> fragments_;
  std::vector<std::uint64_t> checksums_;
  std::vector<bool> recorded_;
  std::set<std::int64_t> non_finite_;
  std::vector<Digests> digests_;
};

}  // namespace lockstep::detail::inline checkpoint
