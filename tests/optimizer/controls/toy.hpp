// A small model whose training is easy to follow by hand.
#pragma once

#include <cmath>
#include <lockstep/lockstep.hpp>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

namespace lockstep::test {

inline constexpr std::array both_shardings = {Sharding::off, Sharding::on};

/// The gradient of an element in a step. Every type holds it, and its sums, exactly.
inline double toy_gradient(std::int64_t step, std::int64_t element) {
  return static_cast<double>((((step * 5) + (element * 3)) % 17) - 8) / 8;
}

/// Parameters that start at 1: one of several blocks, one with a master, and a tiny one.
struct Toy {
  enum : TensorId { wide, narrow, tiny, count };

  explicit Toy(Team& on = world(), ReplicaOptions options = {})
      : team(on),
        model(team,
              {parameter("wide", f64, {36'000}), parameter("narrow", bf16, {170, 100}),
               parameter("tiny", f32, {3})},
              options) {
    for (TensorId id = 0; id < count; ++id) tensors.fill_values(id, 1);
  }

  [[nodiscard]] std::int64_t size_of(TensorId id) const { return model.tensor(id).count(); }

  /// Gives the first `used` tensors `scale` times their gradient, as the mean over the ranks.
  void backward(std::int64_t step, double scale = 1, TensorId used = count) {
    model.begin({.index = team.rank()});
    model.add_loss(static_cast<double>(step));
    for (TensorId id = used - 1; id >= 0; --id) {
      tensors.add(id, tabulate(size_of(id), [&](auto i) { return scale * toy_gradient(step, i); }));
      model.ready(id);
    }
  }

  /// A slot of any tensor, through the caller's kind of array.
  [[nodiscard]] Numbers read(const Optimizer& optimizer, TensorId id, const char* slot) const {
    const DType type = id == wide ? f64 : f32;
    const Array array(team, type, filled(size_of(id), -7));
    optimizer.read_slot(id, slot, array.data(), size_of(id), type);
    return array.numbers();
  }

  void write(Optimizer& optimizer, TensorId id, const char* slot, const Numbers& numbers) const {
    const DType type = id == wide ? f64 : f32;
    optimizer.write_slot(id, slot, Array(team, type, numbers).data(), std::ssize(numbers), type);
  }

  /// In full precision.
  [[nodiscard]] Numbers masters(const Optimizer& optimizer, TensorId id) const {
    return id == narrow ? read(optimizer, id, "master") : tensors.values(id);
  }

  Team& team;
  Replica model;
  Tensors tensors{team, model};
};

/// How closely a toy's tensor follows arithmetic in f64.
inline double tolerance_of(TensorId id) { return id == Toy::wide ? 1e-13 : 1e-5; }

}  // namespace lockstep::test
