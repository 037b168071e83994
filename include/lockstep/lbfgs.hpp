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

/// Whether L-BFGS has ended, and why.
enum class LbfgsStatus : int {
  running,
  small_gradient,  ///< It has met `gradient_tolerance`.
  small_decrease,  ///< It has met `loss_tolerance`.
  /// No lower loss was found, even straight downhill. Either rounding hides all further progress,
  /// or the gradient is not that of the loss.
  stalled,
};
/// The value's name, for a log. Local; no wait; fails here: invalid_argument.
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
  /// The replica's parameters are f32 or f64, and it has no tables.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, invalid_state, mismatch, unsupported, out_of_memory.
  explicit Lbfgs(Replica& model, const LbfgsOptions& options = {})
      : Lbfgs(model, detail::sized(options)) {}

  /// Keeps every element of a parameter between two numbers, which may be infinite. Bounds are not
  /// saved: a program that resumes sets them again.
  /// Collective, between steps; waits for the ranks;
  /// fails on all: invalid_argument, invalid_state, mismatch.
  void set_bounds(TensorId id, double lower, double upper);
  /// The same with bounds for each element, in two arrays of the parameter's type and size, in host
  /// or device memory. Every rank passes the same.
  /// Collective, between steps; waits for the ranks and the stream;
  /// fails on all: invalid_argument, invalid_state, mismatch.
  void set_element_bounds(TensorId id, const void* lower, const void* upper, std::int64_t count,
                          DType type);

  /// Puts the next point to evaluate into the parameters, and returns true. Once it is done, it
  /// puts the best point there and returns false.
  /// Collective, between steps; waits for the ranks and the stream; fails on all: invalid_state.
  bool next();
  /// Finishes the reduction, and takes that point's loss and gradient. Returns whether the point is
  /// accepted, as the start or as the end of an iteration.
  /// Collective; waits for the ranks and the stream; fails on all: invalid_state, not_finite;
  /// fails here: unsupported.
  bool step();
  /// Forgets the history, and starts again from the current parameters. Call it on every rank when
  /// the loss becomes another function. Writing or freezing parameters through the replica does so.
  /// Local; no wait; no errors.
  void restart();

  /// Why `next` last returned false, or `running`. Local; no wait; no errors.
  [[nodiscard]] LbfgsStatus status() const;
  /// The loss at the last accepted point. Local; no wait; no errors.
  [[nodiscard]] double loss() const;
  /// The points that have been accepted, after the first. Local; no wait; no errors.
  [[nodiscard]] std::int64_t iterations() const;
  /// The points that have been evaluated. Local; no wait; no errors.
  [[nodiscard]] std::int64_t evaluations() const;

 private:
  Lbfgs(Replica& model, detail::Sized<LbfgsOptions> options);
};

}  // namespace lockstep
