#include "checkpoint/save/staging.hpp"

#include <algorithm>
#include <set>

namespace lockstep::detail::inline checkpoint {
namespace {
constexpr std::string_view purpose = "checkpoint staging";
}

Staging::Staging(TeamState& team, std::int64_t cap, std::function<std::int64_t()> free_bytes)
    : team_(team), cap_(cap), free_bytes_(std::move(free_bytes)) {}

void Staging::begin(std::int64_t bytes, std::int64_t taken, Write write) {
  write_ = std::move(write);
  left_ = bytes;
  next_ = 0;
  open_ = nullptr;
  held_back_.clear();
  set_room(cap_ - taken);
  streaming_ = bytes > held_ + std::max<std::int64_t>(room_, 0);
  if (bytes > 0) open_buffer();
}

void Staging::set_room(std::int64_t cap) {
  std::int64_t limit = cap;
  if (left_ > held_ && held_ < cap) {
    // A cgroup kills a job that takes too much, so a failed allocation cannot be relied on. The
    // node's ranks all save at once, and leave half of the memory to the program and the file
    // cache.
    limit = std::min(limit, (held_ + (free_bytes_() / team_.topology().node.size())) / 2);
  }
  room_ = std::max(whole_blocks_of(limit), checksum_block_bytes) - held_;
  // Even a small limit is split into several buffers, so that one is filled while another is
  // written.
  buffer_bytes_ = std::clamp(whole_blocks_of(limit / 4), checksum_block_bytes, 16 * mib);
}

void Staging::add(WriteItem item) {
  while (item.bytes > 0) {
    if (open_ == nullptr) open_buffer();
    const std::int64_t room = open_->bytes - used_;
    const std::int64_t bytes = item.bytes <= room ? item.bytes : whole_blocks_of(room);
    if (bytes > 0) copy(item.take_front(bytes), open_->memory.get() + used_);
    used_ += bytes;
    left_ -= bytes;
    if (item.bytes > 0 || left_ == 0) close_buffer();
  }
}

void Staging::open_buffer() {
  if (next_ == buffers_.size() && room_ > 0) grow();
  if (next_ == buffers_.size()) {
    next_ = 0;
    streaming_ = true;
  }
  if (streaming_) hand_over();
  Buffer& buffer = buffers_[next_++];
  if (buffer.written.valid()) {
    team_.monitor().wait([&] { return ready_within(buffer.written, 1e-3); },
                         "the disk to take part of a checkpoint");
  }
  open_ = &buffer;
  used_ = 0;
  batch_ = {};
}

void Staging::close_buffer() {
  Buffer& buffer = *std::exchange(open_, nullptr);
  record_events(batch_);
  const bool from_gpu = !batch_.copies.empty();
  if (from_gpu && !buffer.pinned) batch_.release = [this, &buffer] { pin(buffer); };
  held_back_.emplace_back(&buffer, std::move(batch_));
  // The GPU makes those copies, so the writer takes no time from them.
  if (from_gpu) hand_over();
}

void Staging::hand_over() {
  for (auto& [buffer, batch] : std::exchange(held_back_, {}))
    buffer->written = write_(std::move(batch));
}

void Staging::grow() {
  const std::int64_t bytes =
      std::min({round_up(left_, checksum_block_bytes), buffer_bytes_, room_});
  try {
    buffers_.push_back({allocate_pageable(bytes), bytes, {}});
    room_ -= bytes;
    held_ += bytes;
  } catch (...) {
    if (buffers_.empty() || current_error().code() != ErrorCode::out_of_memory) throw;
    room_ = 0;  // A slow save is better than none.
  }
}

Memory Staging::allocate_pageable(std::int64_t bytes) {
  const std::shared_ptr<std::byte> pages = host_->allocate_pinned(bytes, purpose);
  return team_.device().tracker().track(pages.get(), bytes, Space::host, purpose,
                                        [pages](void* /*data*/) {});
}

void Staging::pin(Buffer& buffer) {
  buffer.pinned = true;
  try {
    buffer.memory = team_.device().allocate_pinned(buffer.bytes, purpose);
  } catch (const Error& error) {
    // Copies to the pageable buffer are only slower.
    if (error.code() != ErrorCode::out_of_memory) throw;
  }
}

void Staging::copy(WriteItem item, std::byte* to) {
  if (item.scattered != nullptr) {
    item.gather(to, item.stream);
  } else if (item.space == Space::device) {
    if (item.late != nullptr) item.stream = item.late->begin();
    team_.device().copy(to, item.data, item.bytes, item.stream);
    if (item.late != nullptr) item.late->end();
  } else {
    // A CPU team's device copies on all of the rank's cores.
    Device& host = team_.device().space() == Space::host ? team_.device() : *host_;
    host.copy(to, item.data, item.bytes, nullptr);
  }
  item.data = to;
  batch_.items.push_back(item);
}

void Staging::record_events(StagedBatch& batch) {
  std::set<Stream> streams;
  for (const WriteItem& item : batch.items) {
    if (item.space == Space::device && streams.insert(item.stream).second) {
      batch.copies.emplace_back(team_.device().make_event(false))->record(item.stream);
    }
  }
}

}  // namespace lockstep::detail::inline checkpoint
