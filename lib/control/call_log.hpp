#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <string>

#include "transport/mpi/comm.hpp"
#include "transport/shm/shared_memory.hpp"

namespace lockstep::detail::inline control {

/// Ranks made different calls. The monitor finds out which, and turns this into an `Error`.
struct Disagreement : std::exception {
  explicit Disagreement(std::int64_t number) : call(number) {}
  std::int64_t call;
};

/// Numbers a team's collective calls from 1, and checks by hash that all ranks make the same ones.
/// Thread-safe.
class CallLog {
 public:
  /// When a call is compared with the other ranks'.
  enum class Check {
    now,        ///< Before any of its data moves.
    later,      ///< While the host runs ahead of a transport that only queues its work.
    with_next,  ///< As `later`, but it may not even start before the rank's next call.
  };
  /// How many calls may still be unchecked when a call of this kind returns.
  static constexpr std::int64_t backlog_for(Check check) {
    return check == Check::now ? 0 : max_backlog;
  }
  /// Ends the description of a call at which a rank has stopped, in mid-step, to make another.
  static constexpr std::string_view mid_step_mark = " (in mid-step)";

  explicit CallLog(Comm comm) : comm_(std::move(comm)) {}

  /// From now on checks through shared memory, which costs a barrier instead of a message.
  void check_through(SharedMemory& memory) { memory_ = &memory; }
  /// From now on sends each hash straight to the next few ranks. An allreduce advances only while
  /// all ranks call MPI, which ranks that run ahead may not do before they block inside NCCL.
  void check_with_neighbours() { neighbours_ = std::min(comm_.size() - 1, max_neighbours); }
  [[nodiscard]] bool checks_in_memory() const { return memory_ != nullptr; }

  /// Makes no MPI call.
  void record(std::string_view call, Check check = Check::now);
  /// Records a call that is checked while the transport may be using the shared memory's
  /// barrier.
  void record_beside_transport(std::string_view call, Check check);
  /// Records a call that the shared memory's next barrier is to check, before any data moves.
  /// Every earlier call has been checked.
  void record_for_next_barrier(std::string_view call);
  /// Adds `mid_step_mark` to what this rank says of its latest call. The hash is unchanged.
  void mark_mid_step();
  /// Starts the checks of the recorded calls, and says whether at most `backlog` are outstanding.
  /// Never blocks. Throws `Disagreement`.
  bool checked(std::int64_t backlog = 0);
  /// Like `checked`, but leaves out a last call of the kind `with_next`, which other ranks may not
  /// have started to compare.
  bool caught_up();

  [[nodiscard]] std::int64_t latest() const;
  /// Call `number` as this rank made it, or how far the rank has come.
  [[nodiscard]] std::string describe(std::int64_t number) const;

  void count_step();
  [[nodiscard]] std::int64_t steps() const;

 private:
  static constexpr std::int64_t max_backlog = 64;
  static constexpr int max_neighbours = 7;

  struct Entry {
    std::string text;
    std::uint64_t hash = 0;  ///< Of this call and all before it.
    Check check = Check::now;
    bool in_memory = false;
  };
  /// A check by message. Each result holds a hash and its complement.
  struct Exchange {
    std::vector<Pending> sends, results;
  };

  [[nodiscard]] Entry& entry(std::int64_t number) { return history_[number % history_.size()]; }
  Entry& append(std::string_view call, Check check);
  [[nodiscard]] Exchange start_exchange(const Entry& call) const;
  bool check_next_in_memory();
  bool check_next_by_message();

  Comm comm_;
  SharedMemory* memory_ = nullptr;
  int neighbours_ = 0;
  mutable std::mutex mutex_;
  std::array<Entry, 4 * max_backlog> history_;
  std::int64_t recorded_ = 0;
  std::int64_t started_ = 0;
  std::int64_t checked_ = 0;
  std::int64_t steps_ = 0;
  std::deque<Exchange> exchanges_;
  bool disagreed_ = false;
};

}  // namespace lockstep::detail::inline control
