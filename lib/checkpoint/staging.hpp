#pragma once

#include <deque>

#include "checkpoint/pieces.hpp"
#include "checkpoint/worker.hpp"

namespace lockstep::detail {

/// Pieces whose `data` is in staging memory, and is there once all of the events are done.
struct Batch {
  std::vector<FilePiece> pieces;
  std::vector<std::shared_ptr<Event>> copies;
};

/// The host memory that holds a snapshot until it is written. It grows up to a cap, and is never
/// given back, since freeing pinned memory waits for the whole GPU.
class Staging {
 public:
  Staging(TeamState& team, std::int64_t cap);

  /// Copies the pieces, each in the order of its stream, and hands them to `write` a batch at a
  /// time. Past the cap it waits for the result of an earlier batch, to use that one's memory.
  void snapshot(const std::vector<FilePiece>& pieces,
                const std::function<Worker::Result(Batch)>& write);

 private:
  struct Slab {
    Memory memory;
    std::int64_t bytes = 0;
    Worker::Result written;
  };

  /// Takes slab `index` once it is free, and moves `index` on. `wanted` is how much is left to
  /// copy.
  Slab& next_slab(std::size_t& index, std::int64_t wanted);
  void grow(std::int64_t wanted);
  void copy(FilePiece piece, std::byte* to, Batch& batch);
  void mark_copies(Batch& batch);

  TeamState& team_;
  std::int64_t room_;  ///< What the cap still allows.
  std::int64_t slab_bytes_;
  std::deque<Slab> slabs_;
};

}  // namespace lockstep::detail
