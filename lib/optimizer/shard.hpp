#pragma once

#include "base/saveable.hpp"
#include "optimizer/groups.hpp"
#include "optimizer/update_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// The masters and slots that this rank keeps: those of the blocks that it owns if the optimizer
/// is sharded, otherwise all. Tables are whole on every rank.
class Shard {
 public:
  /// Collective. Refuses state that does not fit the device.
  Shard(const Model& model, const Groups& groups, bool sharded);

  /// Consecutive `blocks` that one kernel can update, since they have the same rule and types.
  struct Run {
    int rule;
    BlockRange blocks;
  };

  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }
  /// One for each block. Each run has its last first, since the norm has left those in cache.
  [[nodiscard]] const std::vector<DensePiece>& blocks() const { return blocks_; }
  [[nodiscard]] const DeviceArray<DensePiece>& device_blocks() const { return device_blocks_; }
  /// The pieces of blocks and tables that have a master.
  [[nodiscard]] const DeviceArray<Piece>& mastered() const { return mastered_; }
  /// The masters that every rank has a copy of, for a broadcast from `root`.
  [[nodiscard]] std::vector<Range> replicated_masters(int root) const;
  /// The whole of a table.
  [[nodiscard]] Piece table(TensorId id) const {
    return piece_of(id, spans_[id].front(), 0, spans_[id].front().count);
  }

  /// A tensor's arrays are numbered: first its master, and then its rule's slots.
  static constexpr int master = 0, first_slot = 1;
  /// Fills in the type, the distribution and the extents of one of a tensor's arrays.
  void describe(TensorId id, int array, SavedArray& saved) const;

 private:
  /// Consecutive elements of a tensor that this rank keeps.
  struct Span {
    std::int64_t first;
    std::int64_t count;
    std::vector<std::int64_t> offsets = {};  ///< Of each array in `memory_`; -1 for no master.
  };

  void find_spans();
  std::int64_t lay_out(const Groups& groups);
  void require_room(std::int64_t bytes) const;
  void cut_pieces(const Groups& groups);
  void sort_into_runs(const Groups& groups);
  [[nodiscard]] Piece piece_of(TensorId id, const Span& span, std::int64_t skip,
                               std::int64_t count) const;

  const Model& model_;
  bool sharded_;
  std::vector<std::vector<Span>> spans_;  ///< For each tensor.
  Memory memory_;
  std::vector<DensePiece> blocks_;
  std::vector<Run> runs_;
  DeviceArray<DensePiece> device_blocks_;
  DeviceArray<Piece> mastered_;
};

}  // namespace lockstep::detail::inline optimizer
