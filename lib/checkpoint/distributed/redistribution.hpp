#pragma once

#include "checkpoint/distributed/subarray.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline checkpoint {

/// Moves the elements of distributed arrays between the ranks that hold them and the ranks that
/// write or read them, as the two-phase I/O of MPI-IO does.
///
/// It works in rounds. In each, a rank deals with one window of its `Decomposition::exchanged`
/// range, so it needs only two buffers of a window's size, whatever the array and the cut.
class Redistribution {
 public:
  /// Is given a window of the array, and its elements in host memory.
  using Take = std::function<void(ElementRange, const ScatteredElements&)>;
  /// Reads a window of the array into host memory.
  using Read = std::function<void(ElementRange, void*)>;

  /// The buffers take at most a quarter of `staging_bytes`, but no less than a checksum block each.
  Redistribution(TeamState& team, std::int64_t staging_bytes)
      : team_(team), staging_bytes_(staging_bytes) {}

  /// Collective, and needed before the calls that move elements. The first call allocates the
  /// buffers. They are never given back, since freeing pinned memory waits for the whole GPU.
  void prepare();
  [[nodiscard]] std::int64_t held_bytes() const { return 2 * window_bytes_; }

  // These are collective, and wait for `stream` if the subarray is in device memory. If one throws,
  // the caller must fail the team, because the other ranks are waiting for messages.

  /// Passes each window of this rank to `take`, in order.
  void to_file(const Subarray& subarray, Space space, Stream stream, const Take& take);
  /// Overwrites the elements of the subarray that are in any rank's windows.
  void from_file(const Subarray& subarray, Space space, Stream stream, const Read& read);

 private:
  class Round;

  [[nodiscard]] std::int64_t rounds(const Decomposition& decomposition) const;
  void wait_for_copies(Space space, Stream stream);

  TeamState& team_;
  const std::int64_t staging_bytes_;
  const std::unique_ptr<Device> host_ = open_host();
  Comm comm_;
  std::int64_t window_bytes_ = 0;
  Memory window_parts_;  ///< What each rank holds of this rank's window, back to back.
  Memory own_parts_;     ///< What this rank holds of other ranks' windows, a batch at a time.
};

}  // namespace lockstep::detail::inline checkpoint
