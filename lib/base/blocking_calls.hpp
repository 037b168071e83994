#pragma once

#include <list>
#include <mutex>
#include <optional>

#include "base/clock.hpp"

namespace lockstep::detail::inline base {

/// The calls into MPI and NCCL that are under way and have no deadline of their own. A team's
/// watchdog looks here to give them one. Thread-safe.
class BlockingCalls {
 public:
  struct Call {
    const char* name;  ///< A string literal.
    double since;      ///< On the clock of `running_time`.
  };

  /// Lists a call for as long as it lives.
  class Scope {
   public:
    Scope(BlockingCalls& calls, const char* name) : calls_(calls) {
      const std::scoped_lock lock(calls_.mutex_);
      place_ = calls_.list_.insert(calls_.list_.end(), {name, running_time()});
    }
    ~Scope() {
      const std::scoped_lock lock(calls_.mutex_);
      calls_.list_.erase(place_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    BlockingCalls& calls_;
    std::list<Call>::iterator place_;
  };

  [[nodiscard]] std::optional<Call> oldest() {
    const std::scoped_lock lock(mutex_);
    return list_.empty() ? std::nullopt : std::optional(list_.front());
  }

 private:
  std::mutex mutex_;
  std::list<Call> list_;
};

}  // namespace lockstep::detail::inline base
