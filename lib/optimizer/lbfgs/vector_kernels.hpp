// The kernels of L-BFGS. A vector holds the blocks that this rank owns, and each job is one block.
#pragma once

#include <array>
#include <limits>

#include "optimizer/take_gradient_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// What a kernel measures in one block. The host folds the blocks in their order, so the result
/// does not depend on who owns them.
using Measures = std::array<double, 3>;

struct VectorBlock {
  void* values;
  std::int64_t offset;  ///< Within a vector, in bytes.
  std::int64_t index;   ///< Among all ranks' blocks.
  int count;
  int tensor;
  DType type;

  /// This block's part of a vector, which may be null.
  template <class W>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE W* in(std::byte* vector) const {
    return vector == nullptr ? nullptr : as<W>(vector + offset);
  }
};

/// Both vectors are null while there are no bounds.
struct Bounds {
  std::byte *lower = nullptr, *upper = nullptr;

  /// The bound towards which element `i` moves if it goes in the direction of `heading`.
  template <class W>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE W ahead(const VectorBlock& block, std::int64_t i,
                                             W heading) const {
    constexpr W infinity = std::numeric_limits<W>::infinity();
    if (lower == nullptr) return heading > 0 ? infinity : -infinity;
    return block.in<W>(heading > 0 ? upper : lower)[i];
  }
};

/// out = a * x + b * y, times `mask` if that is not null.
struct CombineVectors {
  static constexpr int chunk = blocks_a_chunk;
  const VectorBlock* blocks;
  std::byte* out;
  double a;
  std::byte* x;
  double b;
  std::byte* y;
  std::byte* mask;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const VectorBlock block = blocks[job];
    with_wide_type(block.type, [&]<class W>() {
      W* const result = block.in<W>(out);
      // The factors stay in f64, where they may be beyond the range of f32.
      threads.map(
          block.count, [a = a, b = b](W& to, const W& u, const W& v) { to = W((a * u) + (b * v)); },
          write_only<W>(result), as_const<W>(block.in<W>(x)), as_const<W>(block.in<W>(y)));
      if (mask == nullptr) return;
      threads.map(
          block.count, [](W& to, const W& keeps) { to *= keeps; }, result,
          as_const<W>(block.in<W>(mask)));
    });
  }
};
LOCKSTEP_KERNEL(CombineVectors);

/// The dot products of some pairs of vectors, over the elements that `mask` keeps.
struct DotVectors {
  static constexpr int chunk = blocks_a_chunk;
  const VectorBlock* blocks;
  int pairs;
  std::array<std::byte*, 3> left, right;
  std::byte* mask;
  Measures* measures;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const VectorBlock block = blocks[job];
    with_wide_type(block.type, [&]<class W>() {
      const W* const keeps = block.in<W>(mask);
      for (int pair = 0; pair < pairs; ++pair) {
        const W* const x = block.in<W>(left[pair]);
        const W* const y = block.in<W>(right[pair]);
        const auto product = [=](std::int64_t i) { return double{x[i]} * y[i]; };
        const auto masked = [=](std::int64_t i) { return product(i) * keeps[i]; };
        const double sum = keeps == nullptr
                               ? threads.reduce(block.count, 0.0, std::plus<>(), product)
                               : threads.reduce(block.count, 0.0, std::plus<>(), masked);
        if (threads.leads()) measures[block.index][pair] = sum;
      }
    });
  }
};
LOCKSTEP_KERNEL(DotVectors);

/// Measures the largest element of the projected gradient. Sets `mask`, if that is not null, to 0
/// for an element that the gradient presses against its bound, and to 1 for the others.
struct ProjectGradient {
  static constexpr int chunk = blocks_a_chunk;
  const VectorBlock* blocks;
  std::byte *point, *gradient, *mask;
  Bounds bounds;
  Measures* measures;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const VectorBlock block = blocks[job];
    with_wide_type(block.type, [&]<class W>() {
      const W* const x = block.in<W>(point);
      const W* const g = block.in<W>(gradient);
      const auto larger = [](double a, double b) { return a > b ? a : b; };
      const double largest = threads.reduce(block.count, 0.0, larger, [&](std::int64_t i) {
        const double room = std::fabs(double{bounds.ahead(block, i, -g[i])} - x[i]);
        if (mask != nullptr) block.in<W>(mask)[i] = room > 0 || g[i] == 0 ? 1 : 0;
        return std::fmin(room, std::fabs(double{g[i]}));
      });
      if (threads.leads()) measures[block.index][0] = largest;
    });
  }
};
LOCKSTEP_KERNEL(ProjectGradient);

/// Sets the parameters to point + step * direction, projected into the bounds. It leaves those that
/// are frozen alone. Without a `point` it only projects them, and measures how many it has moved.
struct MoveParameters {
  static constexpr int chunk = blocks_a_chunk;
  const VectorBlock* blocks;
  std::byte *point, *direction;
  double step;
  Bounds bounds;
  const bool* frozen;
  Measures* measures;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const VectorBlock block = blocks[job];
    if (frozen[block.tensor]) return;
    with_wide_type(block.type, [&]<class W>() {
      W* const values = as<W>(block.values);
      const W* const x = point == nullptr ? values : block.in<W>(point);
      const W* const d = block.in<W>(direction);
      const double moved = threads.reduce(block.count, 0.0, std::plus<>(), [&](std::int64_t i) {
        const W wanted = d == nullptr ? x[i] : W(x[i] + (step * d[i]));
        const W lower = bounds.ahead(block, i, W(-1)), upper = bounds.ahead(block, i, W(1));
        values[i] = wanted < lower ? lower : (wanted > upper ? upper : wanted);
        return wanted < lower || wanted > upper ? 1.0 : 0.0;
      });
      if (threads.leads()) measures[block.index][0] = moved;
    });
  }
};
LOCKSTEP_KERNEL(MoveParameters);

/// Measures a trial point, which is in the parameters: the slope of the loss along the projected
/// line, the change that the gradient at `point` predicts, and how many elements have hit a bound.
struct MeasureTrial {
  static constexpr int chunk = blocks_a_chunk;
  const VectorBlock* blocks;
  std::byte *point, *gradient, *direction, *trial_gradient;
  Bounds bounds;
  Measures* measures;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const VectorBlock block = blocks[job];
    with_wide_type(block.type, [&]<class W>() {
      const W* const values = as<W>(block.values);
      const W* const x = block.in<W>(point);
      const W* const g = block.in<W>(gradient);
      const W* const d = block.in<W>(direction);
      const W* const new_g = block.in<W>(trial_gradient);
      const auto stopped = [&](std::int64_t i) {
        return values[i] == bounds.ahead(block, i, d[i]);
      };
      const auto sum = [&](auto term) {
        return threads.reduce(block.count, 0.0, std::plus<>(), term);
      };
      const Measures result = {
          sum([&](std::int64_t i) { return stopped(i) ? 0 : double{new_g[i]} * d[i]; }),
          sum([&](std::int64_t i) { return g[i] * (double{values[i]} - x[i]); }),
          sum([&](std::int64_t i) { return stopped(i) && values[i] != x[i] ? 1.0 : 0.0; })};
      if (threads.leads()) measures[block.index] = result;
    });
  }
};
LOCKSTEP_KERNEL(MeasureTrial);

/// Makes the parameters the new `point`, with the gradient that is in `turn`. Leaves the change of
/// the point in `move`, and that of the gradient in `turn`.
struct AcceptTrial {
  static constexpr int chunk = blocks_a_chunk;
  const VectorBlock* blocks;
  std::byte *point, *gradient, *move, *turn;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const VectorBlock block = blocks[job];
    with_wide_type(block.type, [&]<class W>() {
      const auto rule = [](const W& value, W& x, W& g, W& s, W& y) {
        const W new_g = y;
        s = value - x;
        y = new_g - g;
        x = value;
        g = new_g;
      };
      threads.map(block.count, rule, as_const<W>(block.values), block.in<W>(point),
                  block.in<W>(gradient), write_only<W>(block.in<W>(move)), block.in<W>(turn));
    });
  }
};
LOCKSTEP_KERNEL(AcceptTrial);

/// Sets the given blocks of a vector to one number.
struct FillVector {
  static constexpr int chunk = blocks_a_chunk;
  const VectorBlock* blocks;
  std::byte* vector;
  double number;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const VectorBlock block = blocks[job];
    with_wide_type(block.type, [&]<class W>() {
      threads.map(
          block.count, [value = W(number)](W& to) { to = value; },
          write_only<W>(block.in<W>(vector)));
    });
  }
};
LOCKSTEP_KERNEL(FillVector);

}  // namespace lockstep::detail::inline optimizer
