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

  /// Starts a snapshot of so many bytes, whose batches go to `write`. `taken` bytes of the cap are
  /// in use elsewhere. No later call of the snapshot fails for lack of memory.
  void begin(std::int64_t bytes, std::int64_t taken, Write write);
  /// Copies an item, in the order of its stream. Once the cap is reached, it waits for an earlier
  /// buffer to be written, and reuses that.
  void add(WriteItem item);
  /// Hands over the full buffers that are still held back. The writer thread often shares the
  /// caller's core, so as long as a snapshot fits, writing earlier would only prolong the stall.
  void hand_over();

 private:
  struct Buffer {
    Memory memory;
    std::int64_t bytes = 0;
    Worker::Result written;
    bool pinned = false;
  };

  /// Sets how far the buffers may grow for the snapshot.
  void set_room(std::int64_t cap);
  /// Moves on to the next buffer, and waits for it to be free.
  void open_buffer();
  void close_buffer();
  void grow();
  [[nodiscard]] Memory allocate_pageable(std::int64_t bytes);
  void pin(Buffer& buffer);
  void copy(WriteItem item, std::byte* to);
  void record_events(StagedBatch& batch);

  TeamState& team_;
  const std::int64_t cap_;
  const std::function<std::int64_t()> free_bytes_;
  const std::unique_ptr<Device> host_ = open_host();
  std::int64_t held_ = 0;
  std::int64_t room_ = 0;
  std::int64_t buffer_bytes_ = 0;
  std::deque<Buffer> buffers_;

  // The snapshot that is being taken.
  Write write_;
  std::int64_t left_ = 0;   ///< The bytes that are still to be added.
  bool streaming_ = false;  ///< Whether it is known not to fit, so that buffers are reused.
  std::size_t next_ = 0;    ///< The index of the next buffer.
  Buffer* open_ = nullptr;  ///< The buffer that is being filled.
  std::int64_t used_ = 0;   ///< Of that buffer.
  StagedBatch batch_;       ///< The items in that buffer.
  std::vector<std::pair<Buffer*, StagedBatch>> held_back_;
};

}  // namespace lockstep::detail::inline checkpoint
