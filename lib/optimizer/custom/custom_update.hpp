#pragma once

#include "optimizer/shard.hpp"
#include "optimizer/take_gradient_kernels.hpp"
#include "optimizer/tuning.hpp"
#include "reduce/distribution.hpp"
#include "step/judge.hpp"

namespace lockstep::detail::inline optimizer {

/// The update of the tensors that have a rule of the caller's.
///
/// The reduction leaves each block's sum with the block's owner, and the distribution takes new
/// values from there. A custom rule needs whole tensors, which have owners of their own. So in a
/// sharded step the gradients travel from the first kind of owner to the second, and the values
/// travel back. Without sharding, every rank is both, and nothing travels.
class CustomUpdate {
 public:
  /// Collective. `owners` has each tensor's, and is empty unless the optimizer is sharded.
  CustomUpdate(const Model& model, const Groups& groups, const Shard& shard,
               const std::vector<int>& owners);

  /// Takes the gradients out of the sums that this rank has, and clears those.
  void take_gradients(const Reduced& reduced, DeviceVerdict verdict, const Tuning& tuning) const;
  /// Collective. Brings the active tensors' gradients to their owners, which apply the rules.
  void apply(std::span<const TensorState> states, const Tuning& tuning) const;
  /// Collective. Puts the active tensors' new values where the distribution expects them.
  void publish(std::span<const TensorState> states, const Mirrors& mirrors) const;
  /// Collective. Gives the blocks' owners the values of all tensors.
  void return_all_values() const;

 private:
  /// Consecutive elements of a tensor, whose blocks and whose whole have different owners. One of
  /// those is this rank.
  struct Transfer {
    TensorId id;
    int peer;
    std::int64_t first, count;
    std::int64_t offset;  ///< Of their gradient in `gradients_`.
  };
  /// A tensor that this rank updates.
  struct Owned {
    TensorId id;
    std::int64_t offset;  ///< Likewise.
  };
  using Wanted = std::function<bool(TensorId)>;

  /// Fills the lists, and returns the size of `gradients_`.
  std::int64_t plan(const std::vector<int>& owners, std::vector<PlacedBlock>& summed);
  void connect() const;
  [[nodiscard]] OwnedTensor show(const Owned& owned, const TensorState& state,
                                 const Tuning& tuning) const;
  [[nodiscard]] std::vector<Range> gradients_of(const std::vector<Transfer>& transfers,
                                                const Wanted& wanted) const;
  [[nodiscard]] std::vector<Range> values_of(const std::vector<Transfer>& transfers,
                                             const Wanted& wanted) const;
  void return_values(const Wanted& wanted) const;
  void exchange(Ranges sends, Ranges receives) const;

  const Model& model_;
  const Groups& groups_;
  const Shard& shard_;
  std::vector<Owned> owned_;
  /// What this rank sums for other ranks' tensors, and what other ranks sum for its own.
  std::vector<Transfer> for_others_, from_others_;
  Memory gradients_;
  DeviceArray<PlacedBlock> summed_;
};

}  // namespace lockstep::detail::inline optimizer
