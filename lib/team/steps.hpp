// What a team knows of its replicas' steps.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/hooks.hpp"

namespace lockstep::detail::inline team {

/// A replica's step between `begin` and `finish`.
class OpenStep {
 public:
  virtual ~OpenStep() = default;

  /// Whether `ready` may start it communicating.
  [[nodiscard]] virtual bool overlaps() const = 0;
  /// Whether it has started to communicate.
  [[nodiscard]] virtual bool launched() const = 0;
  /// Collective. Sends the buckets that `ready` has released, so that `call` can follow
  /// them. Fails the team if the ranks have released different ones.
  virtual void flush(std::string_view call) = 0;
};

/// All ranks must launch collectives in the same order. So when several replicas share a team,
/// Lockstep assumes that they finish in the same order as in the previous step, and only the one
/// expected next may reduce during its backward pass.
class StepOrder {
 public:
  /// Counts the team's replicas, from 1.
  std::int64_t next_number() { return ++numbered_; }

  void add(std::int64_t replica) { followers_[replica] = 0; }
  void remove(std::int64_t replica) { followers_.erase(replica); }

  void finished(std::int64_t replica) {
    if (const auto last = followers_.find(last_); last != followers_.end()) last->second = replica;
    last_ = replica;
  }

  [[nodiscard]] bool expects(std::int64_t replica) const {
    const auto last = followers_.find(last_);
    return followers_.size() == 1 || (last != followers_.end() && last->second == replica);
  }

 private:
  /// For each living replica, the one that last finished after it, or 0 if none has.
  std::map<std::int64_t, std::int64_t> followers_;
  std::int64_t last_ = 0;
  std::int64_t numbered_ = 0;
};

struct Steps {
  StepOrder order;
  std::vector<OpenStep*> open;  ///< On this rank.
  /// These run at the end of every step, on the stepping thread and outside any graph capture. What
  /// they throw comes out of the step.
  Hooks<> on_end;
  /// Keeps alive what compares the team's samplers, from the first sampler on.
  std::shared_ptr<void> sampler_check;
};

}  // namespace lockstep::detail::inline team
