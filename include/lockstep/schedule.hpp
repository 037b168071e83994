#pragma once

#include <lockstep/types.hpp>

namespace lockstep {

namespace detail {
inline namespace optimizer {
struct RateCurve;
}
}  // namespace detail

// A schedule multiplies each group's rate by a factor that depends on the number t of updates so
// far. Skipped steps do not count. While t < warmup, the factor is (t + 1) / warmup.

/// After the warm-up, the factor stays 1.
struct Constant {
  std::int64_t warmup = 0;  ///< The updates over which the rate rises.
};

/// After the warm-up, the factor falls in a straight line from 1 to `end`, and then stays there.
struct Linear {
  std::int64_t warmup = 0;  ///< The updates over which the rate rises.
  std::int64_t total = 0;   ///< The update at which it reaches `end`. It includes the warm-up.
  double end = 0;           ///< The last factor.
};

/// Like `Linear`, along half a period of a cosine.
struct Cosine {
  std::int64_t warmup = 0;  ///< The updates over which the rate rises.
  std::int64_t total = 0;   ///< The update at which it reaches `end`.
  double end = 0;           ///< The last factor.
};

/// After the warm-up, the rate is multiplied by `factor` each time that `every` updates have
/// passed.
struct StepDecay {
  std::int64_t warmup = 0;  ///< The updates over which the rate rises.
  std::int64_t every = 0;   ///< The updates between two reductions.
  double factor = 0.1;      ///< Multiplies the rate at each reduction.
};

/// Any one of the schedules above, from which it converts implicitly.
class LOCKSTEP_API Schedule {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  /// Copies the schedule. Local; no wait; no errors.
  Schedule(const Constant& schedule) : Schedule(detail::sized(schedule)) {}
  /// Copies the schedule. Local; no wait; no errors.
  Schedule(const Linear& schedule) : Schedule(detail::sized(schedule)) {}
  /// Copies the schedule. Local; no wait; no errors.
  Schedule(const Cosine& schedule) : Schedule(detail::sized(schedule)) {}
  /// Copies the schedule. Local; no wait; no errors.
  Schedule(const StepDecay& schedule) : Schedule(detail::sized(schedule)) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct detail::Access;
  explicit Schedule(detail::Sized<Constant> schedule);
  explicit Schedule(detail::Sized<Linear> schedule);
  explicit Schedule(detail::Sized<Cosine> schedule);
  explicit Schedule(detail::Sized<StepDecay> schedule);
  std::shared_ptr<const detail::RateCurve> state_;
};

/// For `Optimizer::reduce_on_plateau`. Meanings and defaults are those of PyTorch's
/// `ReduceLROnPlateau`.
struct PlateauOptions {
  double factor = 0.1;         ///< Multiplies the rates.
  std::int64_t patience = 10;  ///< How many scores in a row may fail to improve.
  double threshold = 1e-4;     ///< The fraction of the best score's size by which to improve on it.
  std::int64_t cooldown = 0;   ///< How many scores after a reduction do not count as failures.
  double min_lr = 0;           ///< No rate is lowered past this.
};

}  // namespace lockstep
