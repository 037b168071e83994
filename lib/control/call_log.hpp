#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <string>

#include "transport/mpi/comm.hpp"
#include "transport/shm/shared_memory.hpp"

namespace lockstep::detail {

/// Ranks made different calls. The monitor finds out which, and turns this into an `Error`.
struct Disagreement : std::exception {
  explicit Disagreement(std::int64_t number) : call(number) {}
  std::int64_t call;
};

/// Numbers a team's collective calls from 1, and checks by hash that all ranks make the same ones.
/// Thread-safe.
class CallLog {
 public:
  explicit CallLog(Comm comm) : comm_(std::move(comm)) {}

  /// From now on checks through shared memory, which costs a barrier instead of a message.
  void check_through(SharedMemory& memory) { memory_ = &memory; }

  /// Makes no MPI call.
  void record(std::string_view call);
  /// Records a call that the shared memory's next barrier is to check, before any data moves.
  /// Every earlier call has been checked.
  void record_for_next_barrier(std::string_view call);
  [[nodiscard]] bool checks_in_memory() const { return memory_ != nullptr; }
  /// Starts the checks of the recorded calls, and says whether at most `allowed` are outstanding.
  /// Never blocks. Throws `Disagreement`.
  bool checked(std::int64_t allowed = 0);
  /// How far a host that only queues its collectives may run ahead of their checks.
  static constexpr std::int64_t max_unchecked = 64;

  [[nodiscard]] std::int64_t latest() const;
  /// Call `number` as this rank made it, or how far the rank has come.
  [[nodiscard]] std::string describe(std::int64_t number) const;

  void count_step();
  [[nodiscard]] std::int64_t steps() const;

 private:
  [[nodiscard]] const std::string& text(std::int64_t number) const {
    return history_[number % history_.size()];
  }
  bool check_next_in_memory();
  bool check_next_by_message();

  Comm comm_;
  SharedMemory* memory_ = nullptr;
  mutable std::mutex mutex_;
  std::array<std::string, 4 * max_unchecked> history_;
  std::int64_t recorded_ = 0;
  std::int64_t started_ = 0;
  std::int64_t checked_ = 0;
  std::int64_t steps_ = 0;
  std::deque<Pending> checks_;
  bool disagreed_ = false;
};

}  // namespace lockstep::detail
