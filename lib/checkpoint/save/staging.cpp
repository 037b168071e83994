#include "checkpoint/save/staging.hpp"

#include <algorithm>
#include <set>

namespace lockstep::detail::inline checkpoint {
namespace {
constexpr std::string_view purpose = "checkpoint staging";
}

Staging::Staging(TeamState& team, std::int64_t cap, std::function<std::int64_t()> free_bytes)
    : team_(team), cap_(cap), free_bytes_(std::move(free_bytes)) {}

void Staging::set_room(std::int64_t wanted) {
  std::int64_t limit = cap_;
  if (wanted > held_ && held_ < cap_) {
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

void Staging::snapshot(const std::vector<WriteItem>& items, const Write& write) {
  std::int64_t left = 0;
  for (const WriteItem& item : items) left += item.bytes;
  set_room(left);
  auto next = items.begin();
  WriteItem rest;
  for (std::size_t index = 0; left > 0;) {
    Buffer& buffer = next_buffer(index, left);
    StagedBatch batch;
    for (std::int64_t used = 0; left > 0;) {
      if (rest.bytes == 0) rest = *next++;
      const std::int64_t room = buffer.bytes - used;
      const std::int64_t bytes = rest.bytes <= room ? rest.bytes : whole_blocks_of(room);
      if (bytes == 0) break;
      copy(rest.take_front(bytes), buffer.memory.get() + used, batch);
      used += bytes;
      left -= bytes;
    }
    record_events(batch);
    if (!batch.copies.empty() && !buffer.pinned) batch.release = [this, &buffer] { pin(buffer); };
    buffer.written = write(std::move(batch));
  }
}

Staging::Buffer& Staging::next_buffer(std::size_t& index, std::int64_t wanted) {
  if (index == buffers_.size() && room_ > 0) grow(wanted);
  if (index == buffers_.size()) index = 0;
  Buffer& buffer = buffers_[index++];
  if (buffer.written.valid()) {
    team_.monitor().wait([&] { return ready_within(buffer.written, 1e-3); },
                         "the disk to take part of a checkpoint");
  }
  return buffer;
}

void Staging::grow(std::int64_t wanted) {
  const std::int64_t bytes =
      std::min({round_up(wanted, checksum_block_bytes), buffer_bytes_, room_});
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

void Staging::copy(WriteItem item, std::byte* to, StagedBatch& batch) {
  if (item.space == Space::device) {
    if (item.late != nullptr) item.stream = item.late->begin();
    team_.device().copy(to, item.data, item.bytes, item.stream);
    if (item.late != nullptr) item.late->end();
  } else {
    // A CPU team's device copies on all of the rank's cores.
    Device& host = team_.device().space() == Space::host ? team_.device() : *host_;
    host.copy(to, item.data, item.bytes, nullptr);
  }
  item.data = to;
  batch.items.push_back(item);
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
