#pragma once

#include "checkpoint/format/file.hpp"
#include "checkpoint/format/format.hpp"

namespace lockstep::detail::inline checkpoint {

/// Arrays of at least this size start on a page. Smaller ones share pages with each other and with
/// HDF5's metadata, so one rank writes them all.
inline constexpr std::int64_t least_aligned_bytes = 4096;

/// The HDF5 structure of a checkpoint, without the data. Rank 0 reuses it while the shapes hold.
///
/// It is a sparse file in memory, so HDF5 never writes to the folder. HDF5 does not recover from a
/// failed write, and its many small ones are slow on a network.
class FileLayout {
 public:
  /// The paths are distinct.
  FileLayout(const std::vector<ArrayInfo>& arrays, int ranks);

  [[nodiscard]] const std::vector<ArrayInfo>& arrays() const { return arrays_; }
  /// One for each array, in the order given.
  [[nodiscard]] const std::vector<Placement>& placements() const { return placements_; }
  [[nodiscard]] std::int64_t checksums_offset() const { return checksums_offset_; }
  [[nodiscard]] std::int64_t blocks() const { return blocks_; }
  [[nodiscard]] std::int64_t file_bytes() const { return image_.size(); }

  /// Sets the attributes that differ from save to save.
  void set_step(std::int64_t step, const Labels& labels);
  /// Writes everything except the page-aligned arrays. It makes no HDF5 call.
  void copy_to(const File& file) const;

 private:
  struct Span {
    std::int64_t begin, end;
  };

  void create(const std::vector<ArrayInfo>& arrays, int ranks);
  void find_gaps(const std::vector<ArrayInfo>& arrays);

  std::vector<ArrayInfo> arrays_;
  File image_;
  std::vector<Placement> placements_;
  std::int64_t checksums_offset_ = 0;
  std::int64_t blocks_ = 0;
  std::vector<Span> gaps_;
};

}  // namespace lockstep::detail::inline checkpoint
