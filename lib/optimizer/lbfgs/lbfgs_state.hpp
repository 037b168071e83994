// What stands behind an `Lbfgs`.
#pragma once

#include <lockstep/lbfgs.hpp>

#include "optimizer/lbfgs/history.hpp"
#include "optimizer/lbfgs/line_search.hpp"
#include "optimizer/whole_array.hpp"
#include "reduce/distribution.hpp"
#include "step/replica_state.hpp"

namespace lockstep::detail::inline optimizer {

/// Every rank takes the same decisions from the same numbers, and moves its own blocks.
///
/// Bounds work by projection. An element that the gradient presses against its bound is left out of
/// the direction, and each trial point is moved back into the bounds.
class LbfgsState final : public Saveable, private Masters {
 public:
  /// Collective.
  LbfgsState(std::shared_ptr<ReplicaState> replica, const LbfgsOptions& options);
  ~LbfgsState() override { replica_->set_masters(nullptr); }

  void set_bounds(TensorId id, double lower, double upper);
  void set_bounds(TensorId id, const CallersArray& lower, const CallersArray& upper);
  bool next();
  bool step();
  void restart() { must_restart_ = true; }

  [[nodiscard]] LbfgsStatus status() const { return status_; }
  [[nodiscard]] double loss() const { return loss_; }
  [[nodiscard]] std::int64_t iterations() const { return iterations_; }
  [[nodiscard]] std::int64_t evaluations() const { return evaluations_; }

  std::vector<SavedArray> arrays() override;
  [[nodiscard]] Stream stream() const override { return model_.stream(); }
  void restored() override;

 private:
  using Vector = VectorSpace::Vector;
  /// Checkpoints hold these numbers.
  enum Phase : std::int64_t {
    unstarted,  ///< The parameters are the start, and have not been evaluated.
    accepted,   ///< They are `point_`, from which no search has begun.
    searching,
    stalled,
  };

  // Whoever writes the parameters makes the history useless.
  void follow_values() override { restart(); }
  void broadcast(int /*root*/) override {}
  void restore_values() override { restart(); }
  void substitute(TensorId /*id*/, SavedArray& /*array*/) const override {}

  /// Collective. Starts a call that sets the bounds of a parameter.
  void enter_bounds_call(TensorId id);
  /// Goes back to `unstarted` if anything has asked for it.
  void settle_restart();
  /// Collective. Restarts if the last accepted point is outside the bounds.
  void follow_bounds();
  /// Collective. Returns why there is nothing more to search for, or `running`.
  LbfgsStatus begin_search();
  /// Collective. Returns false if the direction does not lead downhill.
  bool aim();
  /// Collective. Moves this rank's blocks of the parameters. Returns how many a bound has stopped.
  double move_to(Vector point, Vector direction, double step);
  LineSearch::Outcome judge_trial(const Verdict& verdict);
  void accept(double loss);
  void abandon_search();

  std::shared_ptr<ReplicaState> replica_;
  const Model& model_;
  const LbfgsOptions options_;
  VectorSpace space_;
  History history_;
  Vector point_ = nullptr, gradient_ = nullptr, direction_ = nullptr;
  Bounds bounds_;
  Vector mask_ = nullptr;  ///< Null while there are no bounds.
  ValueDistribution distribution_;
  LineSearch search_;
  std::vector<std::uint64_t> bound_hashes_;  ///< For each tensor.

  std::int64_t phase_ = unstarted;
  double loss_ = 0;
  /// The relative decrease in the last iteration, or the largest double if there has been none.
  double decrease_ = 0;
  std::int64_t iterations_ = 0, evaluations_ = 0;
  std::int64_t followed_bounds_ = 0;  ///< A hash of the bounds that the last search had.

  LbfgsStatus status_ = LbfgsStatus::running;
  bool awaits_evaluation_ = false;
  bool must_restart_ = false;
  bool bounds_changed_ = true;
  bool saw_a_loss_ = false;
  std::string frozen_;  ///< What was frozen when the history began.
};

}  // namespace lockstep::detail::inline optimizer
