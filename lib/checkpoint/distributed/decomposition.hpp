#pragma once

#include "checkpoint/distributed/box.hpp"

namespace lockstep::detail::inline checkpoint {

/// How a global array is cut into one box for each rank, and which rank writes and reads each part
/// of it in the file.
///
/// The file holds the array in row-major order, and a rank can only hash and write whole checksum
/// blocks. If every box is one run of the file, as with a cut along the slowest axis, then each
/// rank has most of its checksum blocks to itself, and only those on the borders are exchanged.
/// Under any other cut the file is divided evenly among the ranks, and all of the array is
/// exchanged.
class Decomposition {
 public:
  /// Each box lies within the array, whose elements have `width` bytes.
  Decomposition(Shape global, std::vector<IndexBox> boxes, std::int64_t width);

  [[nodiscard]] const Shape& global() const { return global_; }
  [[nodiscard]] std::int64_t width() const { return width_; }
  [[nodiscard]] const IndexBox& box(int rank) const { return boxes_[rank]; }
  /// The elements of a rank's box that lie in `range` of the array, counted within that box.
  [[nodiscard]] ElementRange part(int rank, ElementRange range) const {
    return part_in_range(boxes_[rank], global_, range);
  }

  // A rank writes and reads these two ranges of the array. Both are whole checksum blocks.

  /// The range that lies in the rank's own box.
  [[nodiscard]] ElementRange direct(int rank) const { return direct_[rank]; }
  /// The range whose elements may belong to any ranks.
  [[nodiscard]] ElementRange exchanged(int rank) const { return exchanged_[rank]; }
  /// The largest size of any rank's `exchanged`.
  [[nodiscard]] std::int64_t most_exchanged() const;

  // These throw an error that starts with `what`. `hosts` has an entry for each rank.

  /// Throws if the box of `rank` overlaps that of a later rank.
  void require_no_overlap(int rank, std::string_view what,
                          std::span<const std::string> hosts) const;
  /// Given that no boxes overlap, throws if some element is in none of them.
  void require_no_hole(std::string_view what, std::span<const std::string> hosts) const;

 private:
  /// The range of the array from the first element of a box to its last.
  [[nodiscard]] ElementRange span_of(const IndexBox& box) const;
  void follow_boxes();
  void divide_evenly();
  /// The number of elements of `region` that no box has.
  [[nodiscard]] std::int64_t uncovered(const IndexBox& region) const;

  Shape global_;
  std::vector<IndexBox> boxes_;
  std::int64_t width_;
  std::vector<ElementRange> direct_;
  std::vector<ElementRange> exchanged_;
};

}  // namespace lockstep::detail::inline checkpoint
