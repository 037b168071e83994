#pragma once

#include <optional>

#include "base/error.hpp"
#include "transport/shm/shared_memory.hpp"

namespace lockstep::detail::inline control {

/// Tells the ranks of a node, through shared memory, that one of them has failed or died.
///
/// Between the GPUs of a node NCCL reports neither, and an aborted kernel can let its peer finish
/// with garbage. So a rank posts its failure here before it aborts, and a rank that has waited for
/// the GPU looks here before it trusts the result. Once open, the board makes no MPI call.
/// Thread-safe.
class FailureBoard {
 public:
  explicit FailureBoard(const Comm& node) : memory_(node.duplicate(), tracker_) {}

  /// Collective over the node. `who` names this rank, and `team_rank` is its number in the team.
  /// Without shared memory the board stays blank.
  Task open(std::string who, int team_rank);
  [[nodiscard]] bool blank() const { return !own_; }

  /// The rank counts as dead if the thread that has called `enter` ends before it calls `leave`.
  void enter();
  void leave();
  /// Says that this process may end without harm to the others.
  void retire();

  void post(const Error& error);
  /// What another rank has posted, if any has.
  [[nodiscard]] std::optional<Error> posted() const;
  /// Says that news of a failure has gone to the team's other nodes too.
  void note_alerted();
  /// Whether another rank of the node has called `note_alerted`.
  [[nodiscard]] bool any_alerted() const;
  struct Death {
    int rank;  ///< In the team.
    Error error;
  };
  /// Names a rank that has died, if any has.
  [[nodiscard]] std::optional<Death> find_dead() const;

 private:
  struct Slot;

  MemoryTracker tracker_;
  SharedMemory memory_;
  Memory own_;
  std::vector<Slot*> peers_;
  std::once_flag posting_;
};

}  // namespace lockstep::detail::inline control
