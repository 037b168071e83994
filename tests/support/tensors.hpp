#pragma once

#include <lockstep/replica.hpp>

#include "support/array.hpp"

namespace lockstep::test {

/// A replica's tensors as numbers, in order on its stream.
class Tensors {
 public:
  Tensors(Team& team, Replica& model) : team_(&team), model_(&model) {}

  [[nodiscard]] Numbers values(TensorId id) const;
  [[nodiscard]] Numbers gradient(TensorId id) const;
  [[nodiscard]] double loss_scale() const;
  void set_values(TensorId id, const Numbers& numbers) const;
  void fill_values(TensorId id, double number) const;

  // As a backward pass does, these apply the loss scale.

  void add(TensorId id, const Numbers& gradient) const;
  /// Adds `number` to every element, and makes the tensor ready.
  void supply(TensorId id, double number) const;
  /// A whole grain, which supplies `number` to every parameter from the last to the first.
  void backward(double number, const Grain& grain = {}) const;
  void add_rows(TensorId id, const Numbers& indices, const Numbers& values) const;

 private:
  [[nodiscard]] Numbers scaled(Numbers numbers) const;

  Team* team_;
  Replica* model_;
};

}  // namespace lockstep::test
