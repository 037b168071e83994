#pragma once

#include "checkpoint/distributed/redistribution.hpp"
#include "checkpoint/finite_history.hpp"
#include "checkpoint/format/source.hpp"
#include "checkpoint/registry.hpp"

namespace lockstep::detail::inline checkpoint {

/// An array of the file and its destination. Their types are equal, or both floating-point.
struct ReadItem {
  const ArrayInfo* from = nullptr;
  const TrackedArray* to = nullptr;
};

/// The memory that restores keep until teardown, since freeing pinned memory waits for the whole
/// GPU.
struct RestoreMemory {
  Redistribution& redistribution;
  std::vector<Memory> uploads = {};  ///< One buffer for each reading thread.
};

/// Moves arrays from a file into the memory of every rank, through a few small buffers. Each rank
/// reads its shards and 1/N of the replicated arrays, and broadcasts the latter.
class Loader {
 public:
  /// Every rank passes the same items. Decomposed arrays need `memory`, and it makes all uploads
  /// quicker.
  Loader(TeamState& team, const Source& source, std::vector<ReadItem> items,
         RestoreMemory* memory = nullptr);

  /// Collective. Reads all that `load` would, and changes nothing. Returns the arrays of the file
  /// that are not finite.
  NonFinite check();
  /// Collective. Overwrites the arrays, and then runs `loaded`. Since there is no way back, any
  /// failure fails the team.
  void load(const std::function<void()>& loaded);

 private:
  struct Chunk {
    const ReadItem* item;
    Extent extent;
    bool exchanged = false;  ///< Whether other ranks hold some of it, so that it is stored later.
    bool finite = true;
  };
  class ChunkReader;

  void add_chunks(const ReadItem& item, Extent extent);
  void add_decomposed(const ReadItem& item);
  enum class Pass { check, store };
  void read_chunks(Pass pass);
  /// Runs `work` on each reading thread, with the thread's number. The caller's is number 0.
  void run_threads(Pass pass, const std::function<void(int)>& work) const;
  [[nodiscard]] int thread_count() const;
  void pin_buffers();
  void wait_for_streams();
  void load_exchanged();
  void broadcast_ranges();

  TeamState& team_;
  const Source& source_;
  std::vector<ReadItem> items_;
  RestoreMemory* memory_;
  std::vector<Chunk> chunks_;
  std::int64_t bytes_ = 0;  ///< Of all the chunks.
  std::map<Space, std::vector<Range>> broadcasts_;
};

}  // namespace lockstep::detail::inline checkpoint
