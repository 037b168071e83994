#pragma once

#include <lockstep/checkpoints.hpp>

#include "checkpoint/distributed/decomposition.hpp"
#include "control/agreement.hpp"

namespace lockstep::detail::inline checkpoint {

/// Part of an array that is not laid out in memory as it is in the file.
class ScatteredElements {
 public:
  virtual ~ScatteredElements() = default;

  /// Copies `range` of the array to consecutive memory, in the order of `stream`.
  virtual void gather(void* to, ElementRange range, Stream stream) const = 0;
};

/// This rank's box of a distributed array, in the caller's memory.
class Subarray final : public ScatteredElements {
 public:
  /// `device` can copy from and to `memory`.
  Subarray(Decomposition decomposition, int rank, BoxMemory memory, Device& device)
      : decomposition_(std::move(decomposition)),
        rank_(rank),
        memory_(std::move(memory)),
        device_(device) {}

  [[nodiscard]] const Decomposition& decomposition() const { return decomposition_; }

  // These copy `part` of the box, counted within it, to and from consecutive memory.

  void pack(void* to, ElementRange part, Stream stream) const;
  void unpack(void* from, ElementRange part, Stream stream) const;

  // These do the same for a `range` of the array that lies wholly in the box.

  void gather(void* to, ElementRange range, Stream stream) const override;
  void scatter(void* from, ElementRange range, Stream stream) const {
    unpack(from, decomposition_.part(rank_, range), stream);
  }

 private:
  Decomposition decomposition_;
  int rank_;
  BoxMemory memory_;
  Device& device_;
};

/// The box of the global array that the caller's array of `shape` holds. Throws, with an error that
/// starts with `what`, if that does not fit into either array.
IndexBox box_of(const Subdomain& subdomain, const Shape& shape, std::string_view what);

/// Where that box lies in the caller's array.
BoxMemory interior_of(void* data, const Subdomain& subdomain, const Shape& shape);

/// Collective. Shares the ranks' boxes, and throws on all ranks unless they tile the array.
Decomposition agree_on_tiling(Agreement& agreement, const Shape& global, const IndexBox& own,
                              std::int64_t width, std::string_view what);

}  // namespace lockstep::detail::inline checkpoint
