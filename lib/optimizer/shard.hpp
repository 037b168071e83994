#pragma once

#include "base/saveable.hpp"
#include "optimizer/groups.hpp"
#include "optimizer/update_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// The masters, averages and slots that this rank keeps. Tables are whole on every rank.
class Shard {
 public:
  /// Collective. Refuses state that does not fit the device. `owners` is empty if every rank keeps
  /// all. Otherwise it has each tensor's rank, or `any_owner` if each block stays with its owner.
  Shard(const Model& model, const Groups& groups, const std::vector<int>& owners, bool averages);

  /// Consecutive `blocks` that one kernel can update, since they have the same rule and types.
  struct Run {
    int rule;
    BlockRange blocks;
  };

  [[nodiscard]] const std::vector<Run>& runs() const { return runs_; }
  /// One for each block that a rule of the library's updates. Each run has its last first, since
  /// the norm has left those in cache.
  [[nodiscard]] const std::vector<DensePiece>& blocks() const { return blocks_; }
  [[nodiscard]] const DeviceArray<DensePiece>& device_blocks() const { return device_blocks_; }
  /// All that this rank keeps of some tensors, in pieces of at most a block.
  [[nodiscard]] std::vector<Piece> pieces(const std::function<bool(TensorId)>& wanted) const;
  /// The masters that every rank has a copy of, for a broadcast from `root`.
  [[nodiscard]] std::vector<Range> replicated_masters(int root) const;
  /// The whole of a table.
  [[nodiscard]] Piece table(TensorId id) const {
    return piece_of(id, spans_[id].front(), 0, spans_[id].front().count);
  }

  /// A tensor's arrays are numbered. Its rule's slots come last.
  static constexpr int master = 0, average = 1, first_slot = 2;
  /// One of the arrays of a tensor that this rank keeps whole. A tensor of the wide type is its own
  /// master.
  [[nodiscard]] void* whole(TensorId id, int array) const {
    return locate(id, spans_[id].front(), array);
  }
  /// Fills in the type, the distribution and the extents of one of a tensor's arrays.
  void describe(TensorId id, int array, SavedArray& saved) const;

 private:
  /// Consecutive elements of a tensor that this rank keeps.
  struct Span {
    std::int64_t first;
    std::int64_t count;
    std::vector<std::int64_t> offsets =
        {};  ///< Of each array in `memory_`; -1 for one that it lacks.
  };

  void find_spans(const std::vector<int>& owners);
  std::int64_t lay_out(const Groups& groups, bool averages);
  void cut_blocks(const Groups& groups);
  void sort_into_runs(const Groups& groups);
  [[nodiscard]] void* locate(TensorId id, const Span& span, std::size_t array) const;
  [[nodiscard]] Piece piece_of(TensorId id, const Span& span, std::int64_t skip,
                               std::int64_t count) const;

  const Model& model_;
  bool sharded_;
  std::vector<std::vector<Span>> spans_;  ///< For each tensor.
  Memory memory_;
  std::vector<DensePiece> blocks_;
  std::vector<Run> runs_;
  DeviceArray<DensePiece> device_blocks_;
};

}  // namespace lockstep::detail::inline optimizer
