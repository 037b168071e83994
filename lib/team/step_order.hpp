#pragma once

#include <cstdint>
#include <map>

namespace lockstep::detail {

/// Tells which of a team's replicas is expected to finish its step next: the one that did so the
/// last time round. Finishing is collective, so all ranks expect the same one, whatever grains each
/// of them has. Only that one may start to reduce early.
class StepOrder {
 public:
  /// Counts the team's replicas, from 1.
  std::int64_t next_number() { return ++numbered_; }

  void enrol(std::int64_t replica) { followers_[replica] = 0; }
  void withdraw(std::int64_t replica) { followers_.erase(replica); }

  void finished(std::int64_t replica) {
    if (const auto last = followers_.find(last_); last != followers_.end()) last->second = replica;
    last_ = replica;
  }

  [[nodiscard]] bool expects(std::int64_t replica) const {
    const auto last = followers_.find(last_);
    return followers_.size() == 1 || (last != followers_.end() && last->second == replica);
  }

 private:
  std::map<std::int64_t, std::int64_t>
      followers_;  ///< For each living replica; 0 if none is known.
  std::int64_t last_ = 0;
  std::int64_t numbered_ = 0;
};

}  // namespace lockstep::detail
