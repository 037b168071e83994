// Memory that all ranks of a node can address, and a barrier that lives in it.
#pragma once

#include <map>
#include <mutex>

#include "transport/mpi/comm.hpp"
#include "transport/transport.hpp"

namespace lockstep::detail::inline transport {

/// Ranks met in a barrier with different tokens, so they are not in the same call.
struct OutOfStep : std::exception {};

class SharedMemory {
 public:
  SharedMemory(Comm node, MemoryTracker& tracker) : node_(std::move(node)), tracker_(tracker) {}

  /// Collective over the node. Leaves `usable` false if the barrier's memory cannot be had.
  Task open();
  [[nodiscard]] bool usable() const { return flags_ != nullptr; }

  /// This rank's place on the node.
  [[nodiscard]] int rank() const { return node_.rank(); }
  [[nodiscard]] int size() const { return node_.size(); }

  /// Collective over the node. Gives each rank `bytes` of zeros, or leaves `result` empty on all.
  Task allocate(Memory& result, std::int64_t bytes, std::string_view purpose);
  /// Where `rank` has its counterpart of `mine`, which lies in one of those allocations.
  [[nodiscard]] std::byte* peer(int rank, const void* mine) const;

  /// Enters the barrier, showing `token` to the other ranks. All that a rank wrote before is
  /// visible to every rank that has seen `all_arrived`.
  void arrive(std::uint64_t token = 0);
  [[nodiscard]] bool all_arrived();
  /// After `all_arrived`.
  [[nodiscard]] bool tokens_match() const;
  /// Makes the next `barrier` show `token`, so that comparing it costs no barrier of its own.
  void offer(std::uint64_t token) { offered_ = token; }
  /// Throws `OutOfStep`.
  [[nodiscard]] auto barrier() {
    arrive(std::exchange(offered_, 0));
    return until([this] { return passed(); });
  }

 private:
  struct Flag;
  [[nodiscard]] Flag& flag(int rank) const;
  [[nodiscard]] bool passed();

  Comm node_;
  MemoryTracker& tracker_;
  mutable std::mutex strides_mutex_;
  /// For each live allocation, by this rank's address, the distance between two ranks' parts.
  std::map<const void*, std::int64_t> strides_;
  Memory flags_;
  std::int64_t flag_stride_ = 0;
  std::uint64_t generation_ = 0;
  std::uint64_t offered_ = 0;
  int first_absent_ = 0;
};

}  // namespace lockstep::detail::inline transport
