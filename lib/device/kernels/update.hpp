// The optimizer's kernels.
#pragma once

#include "device/kernels/rows.hpp"
#include "device/kernels/update_rules.hpp"

namespace lockstep::detail {

/// One tensor's part in the optimizer.
struct Member {
  std::int64_t step = 0;  ///< Its updates so far.
  int group = -1;         ///< -1 for a tensor that is not trained.
  bool lazy = false;
  // The rest holds for the current step.
  bool active = false;
  Method method = Method::sgd;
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
struct Plan {
  static constexpr std::int64_t tensors_a_job = 256;
  Member* members;
  std::int64_t tensors;
  const Hyperparameters* groups;
  const Verdict* verdict;
  const bool* used;
  double max_norm;  ///< 0 for no clipping.
  bool unscaled;    ///< Whether the sums have been unscaled already.

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Stretch part(job, tensors, tensors_a_job);
    crew.each(part.count, [&](std::int64_t offset) {
      Member& member = members[part.first + offset];
      member.active = verdict->applies && member.group >= 0 && used[part.first + offset];
      if (!member.active) return;
      const double clip = max_norm > 0 ? std::fmin(max_norm / (verdict->norm + 1e-6), 1.0) : 1;
      const Hyperparameters& group = groups[member.group];
      member.method = group.method;
      member.exact =
          coefficients(group, ++member.step, member.lazy, unscaled ? 1 : verdict->unscale, clip);
      member.rounded = member.exact.to<float>();
    });
  }
};

/// Consecutive elements of one tensor, with their state. All but `values` have the wide type.
struct Piece {
  void* sum;
  void* values;
  void* master;  ///< The values themselves, unless they have 16 bits.
  void* first_moment;
  void* second_moment;
  std::int64_t count;
  int tensor;
  DType type;
};

/// Updates `count` elements of a piece from `first` on, and clears their `sums`, in one pass.
template <class T, class Crew>
LOCKSTEP_HOST_DEVICE void update(const Crew& crew, const Member& member, const Piece& piece,
                                 std::int64_t first, std::int64_t count, Wide<T>* sums) {
  using W = Wide<T>;
  const auto at = [first](void* array) { return as<W>(array) + first; };
  const auto pass = [&](auto rule, auto*... moments) {
    const auto wide_rule = [rule](W& sum, W& master, auto&... state) {
      rule(sum, master, state...);
      sum = 0;
    };
    if constexpr (std::is_same_v<T, W>) {
      crew.map(count, wide_rule, sums, at(piece.master), moments...);
    } else {
      const auto narrow_rule = [wide_rule](T& value, W& sum, W& master, auto&... state) {
        wide_rule(sum, master, state...);
        value = T(master);
      };
      crew.map(count, narrow_rule, as<T>(piece.values) + first, sums, at(piece.master), moments...);
    }
  };
  const Coefficients<W> c = member.coefficients_as<W>();
  switch (member.method) {
    case Method::sgd:
      return pass([c](W sum, W& value) { c.sgd(sum, value); });
    case Method::momentum:
      return pass([c](W sum, W& value, W& velocity) { c.momentum(sum, value, velocity); },
                  at(piece.first_moment));
    case Method::adam:
      return pass([c](W sum, W& value, W& mean, W& square) { c.adam(sum, value, mean, square); },
                  at(piece.first_moment), at(piece.second_moment));
    case Method::adagrad:
      return pass([c](W sum, W& value, W& square) { c.adagrad(sum, value, square); },
                  at(piece.first_moment));
  }
}

/// The fused dense update: one piece a job.
struct Update {
  static constexpr int spread = 8;
  const Piece* pieces;
  const Member* members;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Piece piece = pieces[job];
    const Member& member = members[piece.tensor];
    with_float_type(piece.type, [&]<class T>() {
      auto* const sums = as<Wide<T>>(piece.sum);
      if (!member.active) return set_to_zero(crew, piece.count, sums);
      update<T>(crew, member, piece, 0, piece.count, sums);
    });
  }
};

/// Updates the rows of a table that have a gradient. The piece's `sum` holds those rows alone.
struct UpdateRows {
  Piece table;
  const Member* members;
  const std::int64_t* rows;
  std::int64_t row_count;
  std::int64_t width;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Member& member = members[table.tensor];
    if (!member.active) return;
    const Stretch part(job, row_count, rows_a_job);
    with_float_type(table.type, [&]<class T>() {
      crew.rows(part.count, [&](std::int64_t offset, const auto& row_crew) {
        const std::int64_t i = part.first + offset;
        update<T>(row_crew, member, table, rows[i] * width, width,
                  as<Wide<T>>(table.sum) + (i * width));
      });
    });
  }
};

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

  LOCKSTEP_HOST_DEVICE void operator()(const auto& crew, std::int64_t job) const {
    const Piece piece = pieces[job];
    piece.type == DType::f16 ? align<Half>(crew, piece) : align<BFloat>(crew, piece);
  }

 private:
  template <class T>
  LOCKSTEP_HOST_DEVICE void align(const auto& crew, const Piece& piece) const {
    if (flow == MasterFlow::to_values) {
      return crew.map(
          piece.count, [](T& value, const float& master) { value = T(master); },
          as<T>(piece.values), as_const<float>(piece.master));
    }
    const bool keeps = flow == MasterFlow::from_changed_values;
    const auto rule = [keeps](float& master, const T& value) {
      master = keeps && widen(T(master)) == widen(value) ? master : widen(value);
    };
    crew.map(piece.count, rule, as<float>(piece.master), as_const<T>(piece.values));
  }
};

}  // namespace lockstep::detail
