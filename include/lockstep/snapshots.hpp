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
  explicit Snapshots(Replica& model, int slots = 2);

  /// The size of a snapshot, and where a tensor starts within it, in bytes.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::int64_t offset(TensorId id) const;

  /// For the thread that steps: copies the model on its stream, and labels the copy `version` (0 or
  /// more). Returns false, having done nothing, while every spare slot is being read or written.
  bool publish(std::int64_t version);
  /// For any thread: copies the newest complete snapshot to `to`, in order on `stream`, and returns
  /// its version, or -1 if there is none yet. `to` is host memory, or on the bound or a declared
  /// GPU.
  std::int64_t read(void* to, Stream stream = nullptr);

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::SnapshotsState> state_;
};

}  // namespace lockstep
