#pragma once

#include "checkpoint/inventory.hpp"
#include "checkpoint/source.hpp"

namespace lockstep::detail {

/// The two have one type, or both are floating-point.
struct Transfer {
  const ArrayInfo* from = nullptr;
  const TrackedArray* to = nullptr;
};

/// Moves arrays from a file into the memory of every rank, through a few small buffers. Each rank
/// reads its shards and its share of the replicated arrays, and broadcasts that share.
class Loader {
 public:
  /// Every rank passes the same transfers. Uploads are quicker through pinned memory, but freeing
  /// it waits for the whole GPU: a caller that can keep some until teardown passes `pinned`.
  Loader(TeamState& team, const Source& source, std::vector<Transfer> transfers,
         std::vector<Memory>* pinned = nullptr);

  /// Collective. Reads all that `load` would, and changes nothing.
  void check();
  /// Collective. Overwrites the arrays, and then runs `loaded`. Since there is no way back, any
  /// failure fails the team.
  void load(const std::function<void()>& loaded);

 private:
  struct Chunk {
    const Transfer* transfer;
    Extent extent;
  };
  class Lane;

  void add_chunks(const Transfer& transfer, Extent extent);
  void read_chunks(bool store);
  [[nodiscard]] int lane_count() const;
  void pin_buffers();
  void wait_for_streams();
  void broadcast_shares();

  TeamState& team_;
  const Source& source_;
  std::vector<Transfer> transfers_;
  std::vector<Memory>* pinned_;  ///< One for each lane.
  std::vector<Chunk> chunks_;
  std::int64_t bytes_ = 0;  ///< Of all the chunks.
  std::map<Space, std::vector<Range>> shares_;
};

}  // namespace lockstep::detail
