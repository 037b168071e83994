#pragma once

#include <lockstep/replica.hpp>

namespace lockstep {

namespace detail {
inline namespace model {
class SnapshotsState;
}
}  // namespace detail

/// Hands consistent copies of a replica's parameters, tables and buffers to other threads, such as
/// actors beside a learner. Neither side ever waits for the other's stream. Nothing is collective.
class LOCKSTEP_API Snapshots {
 public:
  /// Keeps `slots` copies of the model on the team's device, from 2 to 1,024.
  /// Local; no wait; fails here: invalid_argument, out_of_memory.
  explicit Snapshots(Replica& model, int slots = 2);

  /// The size of a snapshot. Local; no wait; no errors.
  [[nodiscard]] std::int64_t bytes() const;
  /// Where a tensor starts within a snapshot, in bytes.
  /// Local; no wait; fails here: invalid_argument.
  [[nodiscard]] std::int64_t offset(TensorId id) const;

  /// For the thread that steps: copies the model on its stream, and labels the copy `version` (0 or
  /// more). Returns false, having done nothing, while every spare slot is being read or written.
  /// Local; no wait; fails here: invalid_argument, invalid_state.
  bool publish(std::int64_t version);
  /// For any thread: copies the newest complete snapshot to `to`, in order on `stream`, and returns
  /// its version, or -1 if there is none yet. `to` is host memory, or on the bound or a declared
  /// GPU.
  /// Local; waits for the stream at most, if `to` is host memory;
  /// fails here: invalid_argument, invalid_state.
  std::int64_t read(void* to, Stream stream = nullptr);

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::SnapshotsState> state_;
};

}  // namespace lockstep
