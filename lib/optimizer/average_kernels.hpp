// The moving average's kernels, apart from its place in the fused update. Each job is one piece.
#pragma once

#include "optimizer/update_kernels.hpp"

namespace lockstep::detail::inline optimizer {

struct MoveAverage {
  static constexpr int spread = 8, chunk = blocks_a_chunk;
  enum Move {
    follow,         ///< If the average has not started, it becomes the current value.
    before_update,  ///< These two do what `Update` does around its rule.
    after_update,
    swap,  ///< Exchanges it with the master.
  };
  const Piece* pieces;
  const TensorState* states;
  Move move;

  LOCKSTEP_HOST_DEVICE void operator()(const auto& threads, std::int64_t job) const {
    const Piece piece = pieces[job];
    const TensorState& state = states[piece.tensor];
    const bool starts =
        move == follow ? state.run.averaging == 0 : move == before_update && state.starts_average;
    with_wide_type(piece.type, [&]<class W>() {
      if (starts) start_average<W>(threads, piece);
      if (move == after_update && state.blend > 0) advance_average<W>(threads, piece, state.blend);
      if (move != swap) return;
      const auto exchange = [](W& average, W& master) {
        const W was = master;
        master = average;
        average = was;
      };
      threads.map(piece.count, exchange, as<W>(piece.average), as<W>(piece.master));
    });
  }
};
LOCKSTEP_KERNEL(MoveAverage);

}  // namespace lockstep::detail::inline optimizer
