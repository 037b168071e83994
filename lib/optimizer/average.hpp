#pragma once

#include "optimizer/average_kernels.hpp"
#include "optimizer/shard.hpp"

namespace lockstep::detail::inline optimizer {

/// The passes over a moving average that the fused update does not make. `Shard` has its memory.
/// Each is ordered on the replica's stream.
class Average {
 public:
  Average(const Model& model, const Groups& groups, const Shard& shard, const TensorState* states)
      : model_(model),
        states_(states),
        all_(model.device(), shard.pieces([](TensorId /*id*/) { return true; }), "bookkeeping"),
        unfused_(model.device(), shard.pieces([&](TensorId id) {
          return groups.is_custom(id) || !model.storage[id].spec->dense();
        }),
                 "bookkeeping") {}

  /// Until the first update the average is the parameters, which the caller may still change. So
  /// this goes ahead of anything that reads it.
  void follow() const { launch(all_, MoveAverage::follow); }
  /// These go around the updates of tables and of tensors with a custom rule.
  void before_update() const { launch(unfused_, MoveAverage::before_update); }
  void after_update() const { launch(unfused_, MoveAverage::after_update); }

  /// Whether the masters hold the average, and the average's memory holds the masters.
  [[nodiscard]] bool swapped() const { return swapped_; }
  void swap() {
    follow();
    launch(all_, MoveAverage::swap);
    swapped_ = !swapped_;
  }
  void restored() { swapped_ = false; }

 private:
  void launch(const DeviceArray<Piece>& pieces, MoveAverage::Move move) const {
    model_.kernels().launch(MoveAverage{pieces.data(), states_, move}, pieces.size(),
                            model_.stream());
  }

  const Model& model_;
  const TensorState* states_;
  DeviceArray<Piece> all_, unfused_;
  bool swapped_ = false;
};

}  // namespace lockstep::detail::inline optimizer
