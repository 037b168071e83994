#pragma once

#include <lockstep/replica.hpp>

namespace lockstep {

/// The tolerances and their defaults are those of SciPy's L-BFGS-B.
struct LbfgsOptions {
  std::int64_t history = 10;         ///< How many past moves shape the next one.
  double gradient_tolerance = 1e-5;  ///< Of the largest element of the projected gradient.
  /// Of an iteration's decrease of the loss, divided by the loss or by 1, whichever is larger.
  double loss_tolerance = 2.220446049250313e-9;
  double first_move = 1;         ///< The L2 length of the first trial, before there is any history.
  std::int64_t max_trials = 20;  ///< Evaluations in one line search.
};

enum class LbfgsStatus : int {
  running,
  small_gradient,  ///< It has met `gradient_tolerance`.
  small_decrease,  ///< It has met `loss_tolerance`.
  /// No lower loss was found, even straight downhill. Either rounding hides all further progress,
  /// or the gradient is not that of the loss.
  stalled,
};
LOCKSTEP_API const char* name_of(LbfgsStatus status);

/// Minimises a replica's loss by L-BFGS, with a line search and with optional bounds. It takes the
/// place of an `Optimizer`. The caller keeps the loop, and evaluates the points that it is given:
///
///     while (lbfgs.next()) {
///       evaluate();  // this rank's grains: begin, add_loss, ready
///       if (lbfgs.step()) checkpoints.save(lbfgs.iterations());
///     }
///
/// The loss must be the same function in every evaluation. The history is sharded. With a
/// `reproducible` replica, no bit of the result depends on the number of ranks.
class LOCKSTEP_API Lbfgs : public Trackable {
 public:
  /// Collective. The replica's parameters are f32 or f64, and it has no tables.
  explicit Lbfgs(Replica& model, const LbfgsOptions& options = {})
      : Lbfgs(model, detail::sized(options)) {}

  /// Collective. Keeps every element of a parameter between two numbers, which may be infinite.
  /// Bounds are not saved: a program that resumes sets them again.
  void set_bounds(TensorId id, double lower, double upper);
  /// Collective. The same with bounds for each element, in two arrays of the parameter's type and
  /// size, in host or device memory. Every rank passes the same.
  void set_element_bounds(TensorId id, const void* lower, const void* upper, std::int64_t count,
                          DType type);

  /// Collective. Puts the next point to evaluate into the parameters, and returns true. Once it is
  /// done, it puts the best point there and returns false. It waits for the replica's stream.
  bool next();
  /// Collective. Finishes the reduction, and takes that point's loss and gradient. Returns whether
  /// the point is accepted, as the start or as the end of an iteration. It waits likewise.
  bool step();
  /// Forgets the history, and starts again from the current parameters. Call it on every rank when
  /// the loss becomes another function. Writing or freezing parameters through the replica does so.
  void restart();

  /// Why `next` last returned false, or `running`.
  [[nodiscard]] LbfgsStatus status() const;
  /// At the last accepted point.
  [[nodiscard]] double loss() const;
  [[nodiscard]] std::int64_t iterations() const;
  [[nodiscard]] std::int64_t evaluations() const;

 private:
  Lbfgs(Replica& model, detail::Sized<LbfgsOptions> options);
};

}  // namespace lockstep
