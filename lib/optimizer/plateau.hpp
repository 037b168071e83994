#pragma once

#include <lockstep/schedule.hpp>

#include <limits>

#include "base/saveable.hpp"

namespace lockstep::detail::inline optimizer {

/// Watches a series of scores, of which lower is better, for the end of their improvement.
class Plateau {
 public:
  static void check(const PlateauOptions& options);

  /// Takes the next score, and returns whether it is time to reduce the rates.
  bool reached(double score, const PlateauOptions& options);
  void add_saved_arrays(std::vector<SavedArray>& arrays);

 private:
  /// Not infinity, which in a checkpoint is taken for a sign that the run has diverged.
  double best_ = std::numeric_limits<double>::max();
  std::int64_t failures_ = 0;
  std::int64_t cooldown_ = 0;
};

}  // namespace lockstep::detail::inline optimizer
