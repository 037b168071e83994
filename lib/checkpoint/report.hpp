// What each rank tells rank 0 about its part of a save. Reports can be joined end to end.
#pragma once

#include <span>

#include "checkpoint/file.hpp"
#include "checkpoint/packing.hpp"
#include "transport/mpi/comm.hpp"

namespace lockstep::detail {

class Report {
 public:
  /// For the blocks numbered from `first`, which this rank has written.
  void add_checksums(std::int64_t first, const std::vector<std::uint64_t>& checksums);
  /// Bytes of block number `block`, for rank 0 to write at `offset`.
  void add_fragment(std::int64_t block, std::int64_t offset, std::string_view bytes);
  void add_failure(int rank, const Error& error);

  [[nodiscard]] std::string take() { return packer_.take(); }

 private:
  Packer packer_;
};

/// Appends the other ranks' reports to rank 0's, along a tree. Collective.
Task gather_reports(const Comm& comm, std::string& reports);

/// The reports of all ranks. It refers to their bytes.
class ReportTally {
 public:
  /// Throws the failure of the lowest rank that had one. Else every block must be accounted for.
  ReportTally(std::string_view reports, std::int64_t blocks, std::span<const std::string> hosts);

  void write_fragments(const File& file) const;
  [[nodiscard]] const std::vector<std::uint64_t>& checksums() const { return checksums_; }

 private:
  struct Fragment {
    std::int64_t block = 0;
    std::int64_t offset = 0;
    std::string_view bytes;
  };

  void enter(std::int64_t block, std::uint64_t checksum);
  void hash_fragments();

  std::vector<Fragment> fragments_;
  std::vector<std::uint64_t> checksums_;
  std::vector<bool> entered_;
};

}  // namespace lockstep::detail
