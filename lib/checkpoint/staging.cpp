#include "checkpoint/staging.hpp"

#include <algorithm>
#include <cstring>
#include <set>

namespace lockstep::detail {
namespace {

constexpr std::int64_t whole_blocks_of(std::int64_t bytes) {
  return bytes - (bytes % checksum_block_bytes);
}

/// Splits off the first `bytes` of `rest`.
FilePiece take_front(FilePiece& rest, std::int64_t bytes) {
  FilePiece front = rest;
  front.bytes = bytes;
  rest.data += bytes;
  rest.bytes -= bytes;
  rest.offset += bytes;
  rest.checksum += bytes / checksum_block_bytes;
  return front;
}

}  // namespace

// Several slabs even under a small cap, so that one is filled while another is written.
Staging::Staging(TeamState& team, std::int64_t cap)
    : team_(team),
      room_(std::max(whole_blocks_of(cap), checksum_block_bytes)),
      slab_bytes_(std::clamp(whole_blocks_of(cap / 4), checksum_block_bytes, 16 * mib)) {}

void Staging::snapshot(const std::vector<FilePiece>& pieces,
                       const std::function<Worker::Result(Batch)>& write) {
  std::int64_t left = 0;
  for (const FilePiece& piece : pieces) left += piece.bytes;
  auto next = pieces.begin();
  FilePiece rest;
  for (std::size_t index = 0; left > 0;) {
    Slab& slab = next_slab(index, left);
    Batch batch;
    for (std::int64_t used = 0; left > 0;) {
      if (rest.bytes == 0) rest = *next++;
      const std::int64_t room = slab.bytes - used;
      const std::int64_t bytes = rest.bytes <= room ? rest.bytes : whole_blocks_of(room);
      if (bytes == 0) break;
      copy(take_front(rest, bytes), slab.memory.get() + used, batch);
      used += bytes;
      left -= bytes;
    }
    mark_copies(batch);
    slab.written = write(std::move(batch));
  }
}

Staging::Slab& Staging::next_slab(std::size_t& index, std::int64_t wanted) {
  if (index == slabs_.size() && room_ > 0) grow(wanted);
  if (index == slabs_.size()) index = 0;
  Slab& slab = slabs_[index++];
  if (slab.written.valid()) {
    team_.monitor().wait([&] { return ready_within(slab.written, 1e-3); },
                         "the disk to take part of a checkpoint");
  }
  return slab;
}

void Staging::grow(std::int64_t wanted) {
  const std::int64_t bytes = std::min({round_up(wanted, checksum_block_bytes), slab_bytes_, room_});
  try {
    slabs_.push_back({team_.device().allocate_pinned(bytes, "checkpoint staging"), bytes, {}});
    room_ -= bytes;
  } catch (...) {
    if (slabs_.empty() || current_error().code() != ErrorCode::out_of_memory) throw;
    room_ = 0;  // A slow save is better than none.
  }
}

void Staging::copy(FilePiece piece, std::byte* to, Batch& batch) {
  if (piece.space == Space::device) {
    if (piece.late != nullptr) piece.stream = piece.late->begin();
    team_.device().copy(to, piece.data, piece.bytes, piece.stream);
    if (piece.late != nullptr) piece.late->end();
  } else {
    std::memcpy(to, piece.data, piece.bytes);
  }
  piece.data = to;
  batch.pieces.push_back(piece);
}

void Staging::mark_copies(Batch& batch) {
  std::set<Stream> streams;
  for (const FilePiece& piece : batch.pieces) {
    if (piece.space == Space::device && streams.insert(piece.stream).second) {
      batch.copies.emplace_back(team_.device().make_event(false))->record(piece.stream);
    }
  }
}

}  // namespace lockstep::detail
