#pragma once

#include "reduce/accumulator.hpp"
#include "reduce/other_streams.hpp"
#include "reduce/progress.hpp"
#include "reduce/reducers.hpp"
#include "reduce/tables.hpp"

namespace lockstep::detail::inline reduce {

/// What the reduction hands to the verdict and the update.
struct Reduced {
  const double* squared_norms;  ///< On the device: of each block, then of each table.
  Sums sums;
  SumState state;
};

/// Drives the reduction of a replica's steps. Buckets are reduced in a fixed order, each as soon as
/// `release` allows. Then come the statistics, the norms and the tables.
class Pipeline final : private OpenStep {
 public:
  /// Collective.
  Pipeline(const Model& model, SumMemory& sums, Accumulator& accumulator, Tables& tables);
  /// Fails the team if other ranks are waiting for the rest of a step.
  ~Pipeline() override;
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  [[nodiscard]] Reducers& reducers() { return reducers_; }
  [[nodiscard]] ReduceMethod method() const { return reducers_.choose().method(); }
  [[nodiscard]] OtherStreams& other_streams() { return other_streams_; }

  /// Tells the team that a step has begun.
  void open() { team_.steps().open.push_back(this); }
  /// Says that updates will follow, so that `finish` keeps the full precision of what it exposes.
  void expect_updates() { expects_updates_ = true; }
  /// Whether `release` is of any use.
  [[nodiscard]] bool overlaps() const override { return overlaps_; }
  /// Lets the first `buckets` buckets leave, because this rank's last grain is done with them.
  /// From one thread at a time. If it returns true, call `nudge`.
  bool release(std::int64_t buckets, const Contribution& own);
  [[nodiscard]] bool launched() const override { return launched_; }
  /// Advances what has been released, without waiting. From any thread.
  void nudge() { progress_->nudge(); }

  /// Refuses to finish out of turn, or on the wrong thread, and changes nothing.
  void require_finishable(std::string_view call) const;
  /// Collective. `call` holds whatever must match on all ranks. If it throws and the team has not
  /// failed, then it has thrown on every rank, and the step has been discarded.
  Reduced finish(const Contribution& own, Goal goal, std::string_view call);
  /// Returns the gradients that `finish` exposed, with the caller's changes, for an update.
  Reduced take_back(Reduced finished);
  /// Collective. Compares a call that is part of a step with the other ranks'.
  void compare(std::string_view call) { team_.collectives().compare(call, check_); }
  /// Zeroes the gradients.
  void clear();

 private:
  void flush(std::string_view call) override;

  /// Logs the step's first call, and returns the task that settles the plan and then reduces each
  /// bucket once it is released.
  Task launch(const Contribution& own, std::string_view call, CallLog::Check when_queued);
  Task reduce_buckets(Contribution own);
  [[nodiscard]] std::string overlapped_call() const;
  /// Polls that task with `advance` until it returns true, and meanwhile compares `call` with the
  /// other ranks'.
  void compare_beside_buckets(std::string_view call, CallLog::Check check,
                              const std::function<bool()>& advance);
  /// Returns the error if the ranks' grains overlap.
  std::optional<Error> plan_order(std::vector<Run> runs);
  /// Waits for all the buckets. `task` is empty if none has been released.
  void finish_buckets(std::optional<Task> task, const Contribution& own, std::string_view call);
  Reduced complete(const Contribution& own, Goal goal);
  /// Shows the caller, in the gradients, the sums that have met this goal.
  void expose(Goal goal, Stream stream);
  /// A rank that is alone has nothing to add, so its norm and its update can read its grain where
  /// it lies.
  [[nodiscard]] bool can_skip_reduction(const Contribution& own, Goal goal) const;
  Reduced skip_reduction(const Contribution& own, Goal goal, std::string_view call);
  Reduced with_tables(const Sums& sums, SumState state);
  [[nodiscard]] ReducePlan plan(const Contribution& own) const {
    return {order_, own.weight, reducers_.sharded()};
  }
  void close();

  const Model& model_;
  TeamState& team_;
  SumMemory& sums_;
  Accumulator& accumulator_;
  Tables& tables_;
  SquaredNorms norms_;
  Reducers reducers_;
  OtherStreams other_streams_;
  SumPlan order_;
  std::vector<Run> runs_;  ///< Every rank's grains, if the sum is reproducible.
  const CallLog::Check check_;
  const bool overlaps_;
  /// Whether buckets can leave with no MPI call, on any thread, before the call has been compared.
  const bool only_queues_;

  bool expects_updates_ = false;
  bool launched_ = false;
  std::atomic<bool> planned_ = false;
  std::atomic<std::int64_t> released_ = 0, sent_ = 0;  ///< Buckets, counted from the first.
  std::int64_t counted_ = 0;
  double next_nudge_ = 0;
  std::optional<Error> refusal_;
  std::optional<Progress> progress_;
};

}  // namespace lockstep::detail::inline reduce
