#pragma once

#include "replica/dense_sum.hpp"
#include "replica/other_streams.hpp"
#include "replica/progress.hpp"
#include "replica/table_sum.hpp"

namespace lockstep::detail {

/// The communication of a replica's steps. A step's buckets leave in one order, as far ahead of its
/// end as `release` allows; then come the ledger, the tables and the verdict.
class Reducer {
 public:
  /// Collective.
  explicit Reducer(const Model& model);
  /// Fails the team if other ranks are waiting for the rest of a step.
  ~Reducer();
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;

  [[nodiscard]] Accounts& accounts() { return accounts_; }
  [[nodiscard]] DenseSum& dense() { return dense_; }
  [[nodiscard]] std::span<TableSum> tables() { return tables_; }
  [[nodiscard]] OtherStreams& other_streams() { return other_streams_; }
  /// Takes note of the model's frozen tensors, which all ranks must agree on.
  void frozen_changed() { title_.clear(); }
  /// Names the replica in a collective call.
  const std::string& title();

  /// A step has begun, so the team refuses other collective calls until `finish`.
  void open();
  /// Whether `release` is of any use.
  [[nodiscard]] bool overlaps() const { return overlaps_; }
  /// Lets the first `buckets` buckets leave: the last of this rank's `grains` is done with them.
  /// From one thread at a time. If it returns true, call `nudge`.
  bool release(std::int64_t buckets, Run grains, double weight);
  /// Advances what has been released, without waiting. From any thread.
  void nudge() { progress_.nudge(); }

  /// Refuses to finish out of turn, or on the wrong thread, and changes nothing.
  void require_finishable(std::string_view call) const;
  /// Collective. `call` holds whatever must match on all ranks. If it throws and the team has not
  /// failed, then it has thrown on every rank.
  void finish(Goal goal, std::string_view call, Run grains, double weight);
  /// Collective. Checks a call that is part of a step, and so may come while other steps are open.
  void meet(std::string_view call);

 private:
  /// Returns the error if the runs overlap.
  std::optional<Error> plan_for(std::vector<Run> runs);
  Task reduce_buckets(std::string first_call);
  void reduce_tables(Goal goal);
  void close();

  const Model& model_;
  TeamState& team_;
  Accounts accounts_;
  DenseSum dense_;
  std::vector<TableSum> tables_;
  OtherStreams other_streams_;
  const bool overlaps_;
  /// Whether buckets can leave with no MPI call, on any thread, ahead of the check of the call.
  const bool only_queues_;
  std::string title_;

  struct Open final : OpenStep {
    [[nodiscard]] bool launched() const override { return started; }
    std::string flush() override {
      fail(ErrorCode::invalid_state, "a collective call came after buckets had left");
    }
    bool started = false;
  } open_step_;
  std::atomic<std::int64_t> released_ = 0;
  std::int64_t counted_ = 0;
  double next_nudge_ = 0;
  Run grains_;
  double weight_ = 0;
  std::vector<Run> runs_;  ///< Every rank's grains, if the sum is reproducible.
  std::optional<Error> refusal_;
  Progress progress_;
};

}  // namespace lockstep::detail
