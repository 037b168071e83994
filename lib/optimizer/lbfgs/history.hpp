#pragma once

#include "optimizer/lbfgs/vector_space.hpp"

namespace lockstep::detail::inline optimizer {

/// The last few moves of the point, and the turn that each gave the gradient. Together they stand
/// for the inverse of the loss's Hessian.
class History {
 public:
  using Vector = VectorSpace::Vector;

  /// Collective.
  History(VectorSpace& space, std::int64_t capacity)
      : space_(space), moves_(space.allocate(capacity)), turns_(space.allocate(capacity)) {}

  [[nodiscard]] bool empty() const { return pairs_ == 0; }
  void clear() { pairs_ = 0; }
  /// Where the next pair goes. Once a direction has been found, they may serve as scratch.
  [[nodiscard]] Vector next_move() const { return moves_[next_]; }
  [[nodiscard]] Vector next_turn() const { return turns_[next_]; }
  /// Takes that pair in, in place of the oldest.
  void push();

  /// Collective. Sets `direction` to minus the inverse Hessian times `gradient`, over the elements
  /// that `mask` keeps, or over all if it is null. Returns false if no pair has positive curvature
  /// there, in which case the direction is minus the gradient.
  bool descend(Vector direction, Vector gradient, Vector mask) const;

  void add_saved_arrays(std::vector<SavedArray>& arrays);
  void add_saved_vectors(std::vector<SavedArray>& arrays, TensorId id) const;

 private:
  VectorSpace& space_;
  std::vector<Vector> moves_, turns_;  ///< A ring.
  std::int64_t next_ = 0, pairs_ = 0;
};

}  // namespace lockstep::detail::inline optimizer
