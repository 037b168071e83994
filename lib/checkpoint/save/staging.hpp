#pragma once

#include <deque>

#include "checkpoint/save/worker.hpp"
#include "checkpoint/save/write_plan.hpp"

namespace lockstep::detail::inline checkpoint {

/// Items whose `data` is in staging memory. It is valid once all of the events are done.
struct StagedBatch {
  std::vector<WriteItem> items = {};
  std::vector<std::shared_ptr<Event>> copies = {};
  /// If it is set, the writer thread calls it after those events, and writes the batch that it
  /// returns.
  std::function<StagedBatch()> fetch = {};
  /// If it is set, the writer thread calls it once it is done with the memory.
  std::function<void()> release = {};
};

/// The host memory that holds a snapshot until it is written. It grows up to a cap, and is never
/// given back, since freeing pinned memory waits for the whole GPU.
///
/// Pinning takes longer than a copy to pageable memory. So a buffer starts pageable, and the writer
/// thread pins it after its first use, if it has taken anything from the GPU.
class Staging {
 public:
  using Write = std::function<Worker::Result(StagedBatch)>;

  /// `free_bytes` tells how much host memory the job may still take on this node.
  Staging(TeamState& team, std::int64_t cap, std::function<std::int64_t()> free_bytes);

  /// Copies the items, each in the order of its stream, and hands them to `write` a buffer at a
  /// time. Once the cap is reached, it waits for an earlier buffer to be written, and reuses that.
  void snapshot(const std::vector<WriteItem>& items, const Write& write);

 private:
  struct Buffer {
    Memory memory;
    std::int64_t bytes = 0;
    Worker::Result written;
    bool pinned = false;
  };

  /// Waits for buffer `index` to be free, and advances `index`. `wanted` bytes remain to be copied.
  Buffer& next_buffer(std::size_t& index, std::int64_t wanted);
  /// Sets how far the buffers may grow for a snapshot of `wanted` bytes.
  void set_room(std::int64_t wanted);
  void grow(std::int64_t wanted);
  [[nodiscard]] Memory allocate_pageable(std::int64_t bytes);
  void pin(Buffer& buffer);
  void copy(WriteItem item, std::byte* to, StagedBatch& batch);
  void record_events(StagedBatch& batch);

  TeamState& team_;
  const std::int64_t cap_;
  const std::function<std::int64_t()> free_bytes_;
  const std::unique_ptr<Device> host_ = open_host();
  std::int64_t held_ = 0;
  std::int64_t room_ = 0;
  std::int64_t buffer_bytes_ = 0;
  std::deque<Buffer> buffers_;
};

}  // namespace lockstep::detail::inline checkpoint
