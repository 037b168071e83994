#pragma once

#include <functional>
#include <lockstep/tensor.hpp>

namespace lockstep {

/// A whole tensor that this rank is to update. Its arrays are on the team's device, have the
/// tensor's shape, and hold elements of `type`.
struct OwnedTensor {
  TensorId id;               ///< The tensor's place in its replica.
  DType type;                ///< f64 for an f64 tensor, otherwise f32.
  void* values;              ///< For a 16-bit tensor, its master.
  void* gradient;            ///< Reduced, unscaled and clipped. The rule may overwrite it.
  std::vector<void*> slots;  ///< In the order of their names. They start at zero.
  std::int64_t step;         ///< The number of this update of the tensor, counted from 1.
  double lr;                 ///< With the schedule applied.
  double weight_decay;       ///< The rule applies it, if it wants to.
};

/// An update rule of the caller's. Each tensor has one owner among the ranks, unless sharding is
/// off. The library keeps and saves the slots, and sends the new values to the other ranks.
struct CustomRule {
  /// Is called in `Optimizer::step`, with those of the group's tensors that this rank owns and that
  /// have a gradient, if there are any. It orders its work on the replica's stream, and makes no
  /// collective call. If it throws, a team of several ranks fails.
  std::function<void(const std::vector<OwnedTensor>&)> update;
  /// The names of the arrays to keep for each tensor, made of letters, digits and underscores.
  std::vector<std::string> slots = {};
  double lr = 1e-3;         ///< The learning rate.
  double weight_decay = 0;  ///< Is passed on to `update`.
  /// The work that a tensor's update takes, in any unit, by which the ranks are balanced. If it is
  /// empty, that is the number of elements.
  std::function<double(TensorId)> cost = {};
};

}  // namespace lockstep
