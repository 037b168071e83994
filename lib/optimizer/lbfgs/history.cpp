#include "optimizer/lbfgs/history.hpp"

namespace lockstep::detail::inline optimizer {

void History::push() {
  next_ = (next_ + 1) % std::ssize(moves_);
  pairs_ = std::min(pairs_ + 1, std::ssize(moves_));
}

// The two-loop recursion of Nocedal (1980). Each pair's curvature is measured afresh, since the
// mask changes from one iteration to the next.
bool History::descend(Vector direction, Vector gradient, Vector mask) const {
  struct Used {
    Vector move, turn;
    double curvature, along;
  };
  const auto add = [&](double own_factor, double factor, Vector other) {
    space_.launch(CombineVectors{{}, direction, own_factor, direction, factor, other, mask});
  };
  space_.launch(CombineVectors{{}, direction, -1, gradient, 0, gradient, mask});

  std::vector<Used> used;
  double scale = 1;
  for (std::int64_t age = 1; age <= pairs_; ++age) {
    const std::int64_t place = (next_ - age + std::ssize(moves_)) % std::ssize(moves_);
    Vector move = moves_[place], turn = turns_[place];
    const auto [onto, curvature, square] = total(
        space_.measure(DotVectors{{}, 3, {move, move, turn}, {direction, turn, turn}, mask, {}}));
    const double along = onto / curvature;
    if (curvature <= 0 || !std::isnormal(curvature / square) || !std::isfinite(along)) continue;
    if (used.empty()) scale = curvature / square;
    used.push_back({move, turn, curvature, along});
    add(1, -along, turn);
  }
  if (used.empty()) return false;

  add(scale, 0, gradient);
  std::ranges::reverse(used);
  for (const auto& pair : used) {
    const double onto =
        total(space_.measure(DotVectors{{}, 1, {pair.turn}, {direction}, mask, {}}))[0];
    add(1, pair.along - (onto / pair.curvature), pair.move);
  }
  return true;
}

void History::add_saved_arrays(std::vector<SavedArray>& arrays) {
  const auto add = [&](const char* name, std::int64_t& field, std::int64_t most) {
    arrays.push_back(required_array("lbfgs", name, &field));
    arrays.back().vet = [most](const void* saved) {
      const std::int64_t number = *static_cast<const std::int64_t*>(saved);
      if (number >= 0 && number <= most) return;
      fail(ErrorCode::mismatch, "the checkpoint's L-BFGS history does not fit this one");
    };
  };
  add("next_pair", next_, std::ssize(moves_) - 1);
  add("pairs", pairs_, std::ssize(moves_));
}

void History::add_saved_vectors(std::vector<SavedArray>& arrays, TensorId id) const {
  for (std::size_t place = 0; place < moves_.size(); ++place) {
    arrays.push_back(space_.part_of(moves_[place], id, fmt::format("move_{}", place)));
    arrays.push_back(space_.part_of(turns_[place], id, fmt::format("turn_{}", place)));
  }
}

}  // namespace lockstep::detail::inline optimizer
