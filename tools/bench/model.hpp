// Replicas with the shapes of well-known networks, and noise for their values and gradients.
#pragma once

#include <lockstep/replica.hpp>

#include "context.hpp"
#include "noise.hpp"

namespace lockstep::bench {

using Shapes = std::vector<Shape>;

/// 148 tensors of 124,439,808 elements, before --shrink divides each first extent.
Shapes gpt2_shapes(const Context& context);
/// 161 tensors of 25,557,032 elements, likewise.
Shapes resnet50_shapes(const Context& context);

std::vector<Tensor> parameters_of(const Shapes& shapes, DType type = f32);

/// A replica of f32 parameters in the library's memory, indexed as one flat array.
class Model {
 public:
  /// The seed of the values after `initialise`. A rank's gradients have its number for theirs.
  static constexpr int values_seed = -1;

  /// Collective.
  Model(Context& context, const Shapes& shapes, ReplicaOptions options = {});

  Replica& replica() { return replica_; }
  [[nodiscard]] std::int64_t count() const { return starts_.back(); }
  [[nodiscard]] std::int64_t bytes() const { return count() * float_bytes; }

  void initialise(int seed = values_seed);
  /// Stands for a backward pass: adds this rank's noise to every gradient.
  void add_gradients();
  /// Makes every tensor ready, last first.
  void ready();
  /// Collective. One grain a rank, from `ready` to the end of `finish`. Checks the first result.
  double time_reduction();

  /// Both compare a few elements of every tensor.
  bool values_match(const Expected& expected);
  bool gradients_match(const Expected& expected);
  /// The bits of the first, the middle and the last value of every tensor.
  std::vector<std::uint32_t> sample_bits();

 private:
  [[nodiscard]] std::int64_t count(TensorId id) const { return starts_[id + 1] - starts_[id]; }
  bool tensor_matches(TensorId id, const float* data, const Expected& expected);

  Context& context_;
  Replica replica_;
  Noise noise_;
  std::vector<std::int64_t> starts_{0};
  bool checked_ = false;
};

/// A model's values after `initialise` and so many steps of the default AdamW on `add_gradients`.
Expected after_adamw_steps(int ranks, std::int64_t steps, double clip_factor = 1);

}  // namespace lockstep::bench
