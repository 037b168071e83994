// The optimizer's kernels.
#pragma once

#include "optimizer/rules/all.hpp"
#include "reduce/table_kernels.hpp"
#include "step/verdict_kernels.hpp"

namespace lockstep::detail::inline optimizer {

/// One tensor's part in the optimizer.
struct TensorState {
  std::int64_t step = 0;  ///< Its updates so far.
  int group = -1;         ///< -1 for a tensor that is not trained.
  bool lazy = false;
  // The rest holds for the current step.
  bool active = false;
  int rule = 0;
  Coefficients<double> exact = {};
  Coefficients<float> rounded = {};

  template <class W>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE Coefficients<W> coefficients_as() const {
    if constexpr (std::is_same_v<W, float>) {
      return rounded;
    } else {
      return exact;
    }
  }
};

/// Decides which tensors this step updates, and by how much.
struct PrepareUpdate {
  static constexpr std::int64_t tensors_a_job = 256;
  TensorState* states;
  std::int64_t tensors;
  const Hyperparameters* groups;
  const Verdict* verdict;
  const bool* used;
  double max_norm;  ///< 0 for no clipping.
  bool unscaled;    ///< Whether the sums have been unscaled already.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Stretch part(job, tensors, tensors_a_job);
    threads.each(part.count, [&](std::int64_t offset) {
      TensorState& state = states[part.first + offset];
      state.active = verdict->applies && state.group >= 0 && used[part.first + offset];
      if (!state.active) return;
      const double clip = max_norm > 0 ? std::fmin(max_norm / (verdict->norm + 1e-6), 1.0) : 1;
      const Hyperparameters& group = groups[state.group];
      state.rule = group.rule;
      ++state.step;
      AllRules::with(group.rule,
                     [&]<class R>() { state.exact = R::prepare(group, state.step, state.lazy); });
      state.exact.unscale = unscaled ? 1 : verdict->unscale;
      state.exact.clip = clip;
      state.exact.decay = group.decoupled ? 0 : group.weight_decay;
      state.rounded = state.exact.to<float>();
    });
  }
};
LOCKSTEP_KERNEL(PrepareUpdate);

/// Consecutive elements of one tensor, with their state. All but `values` have the wide type.
struct Piece {
  void* sum;
  void* values;
  void* master;  ///< The values themselves, unless they have 16 bits.
  std::array<void*, AllRules::max_slots> slots;
  std::int64_t count;
  int tensor;
  DType type;
};

/// Applies the rule R to `count` elements of a piece from `first` on, and clears their `sums`, in
/// one pass. `Slots` counts the rule's slots.
template <class R, class T, std::size_t... Slots>
LOCKSTEP_HOST_DEVICE void apply_rule(const auto& threads, const Coefficients<Wide<T>> c,
                                     const Piece& piece, std::int64_t first, std::int64_t count,
                                     Wide<T>* sums, std::index_sequence<Slots...> /*slots*/) {
  using W = Wide<T>;
  const auto wide_rule = [c](W& sum, W& master, auto&... slots) {
    R::apply(c, c.gradient(sum, master), master, slots...);
    sum = 0;
  };
  W* const masters = as<W>(piece.master) + first;
  if constexpr (std::is_same_v<T, W>) {
    threads.map(count, wide_rule, sums, masters, (as<W>(piece.slots[Slots]) + first)...);
  } else {
    const auto narrow_rule = [wide_rule](T& value, W& sum, W& master, auto&... slots) {
      wide_rule(sum, master, slots...);
      value = T(master);
    };
    threads.map(count, narrow_rule, as<T>(piece.values) + first, sums, masters,
                (as<W>(piece.slots[Slots]) + first)...);
  }
}

template <class R>
using SlotsOf = std::make_index_sequence<std::tuple_size_v<decltype(R::slots)>>;

/// The same with the state's rule.
template <class T>
LOCKSTEP_HOST_DEVICE void update(const auto& threads, const TensorState& state, const Piece& piece,
                                 std::int64_t first, std::int64_t count, Wide<T>* sums) {
  const auto c = state.coefficients_as<Wide<T>>();
  AllRules::with(state.rule, [&]<class R>() {
    apply_rule<R, T>(threads, c, piece, first, count, sums, SlotsOf<R>());
  });
}

/// The fused dense update: one piece a job.
struct Update {
  static constexpr int spread = 8;
  const Piece* pieces;
  const TensorState* states;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Piece piece = pieces[job];
    const TensorState& state = states[piece.tensor];
    with_float_type(piece.type, [&]<class T>() {
      auto* const sums = as<Wide<T>>(piece.sum);
      if (!state.active) return set_to_zero(threads, piece.count, sums);
      update<T>(threads, state, piece, 0, piece.count, sums);
    });
  }
};
LOCKSTEP_KERNEL(Update);

/// Updates the rows of a table that have a gradient. The piece's `sum` holds those rows alone.
struct UpdateRows {
  Piece table;
  const TensorState* states;
  const std::int64_t* rows;
  std::int64_t row_count;
  std::int64_t width;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const TensorState& state = states[table.tensor];
    if (!state.active) return;
    const Stretch part(job, row_count, rows_a_job);
    with_float_type(table.type, [&]<class T>() {
      threads.rows(part.count, [&](std::int64_t offset, const auto& row_threads) {
        const std::int64_t i = part.first + offset;
        update<T>(row_threads, state, table, rows[i] * width, width,
                  as<Wide<T>>(table.sum) + (i * width));
      });
    });
  }
};
LOCKSTEP_KERNEL(UpdateRows);

enum class MasterFlow {
  from_values,
  from_changed_values,  ///< A master that still rounds to its value keeps its low bits.
  to_values,
};

/// Brings 16-bit values and their masters back in line: one piece a job.
struct AlignMasters {
  static constexpr int spread = 8;
  const Piece* pieces;
  MasterFlow flow;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Piece piece = pieces[job];
    piece.type == DType::f16 ? align<Half>(threads, piece) : align<BFloat>(threads, piece);
  }

 private:
  template <class T>
  LOCKSTEP_HOST_DEVICE void align(const auto& threads, const Piece& piece) const {
    if (flow == MasterFlow::to_values) {
      return threads.map(
          piece.count, [](T& value, const float& master) { value = T(master); },
          as<T>(piece.values), as_const<float>(piece.master));
    }
    const bool keeps = flow == MasterFlow::from_changed_values;
    const auto rule = [keeps](float& master, const T& value) {
      master = keeps && widen(T(master)) == widen(value) ? master : widen(value);
    };
    threads.map(piece.count, rule, as<float>(piece.master), as_const<T>(piece.values));
  }
};
LOCKSTEP_KERNEL(AlignMasters);

}  // namespace lockstep::detail::inline optimizer
