#include "checkpoint/save/writer.hpp"

#include <fcntl.h>

#include <cerrno>

#include "base/clock.hpp"
#include "checkpoint/format/finite.hpp"

namespace lockstep::detail::inline checkpoint {

Writer::Writer(TeamState& team, std::string folder, const std::string& name,
               std::unique_ptr<TemporaryFile> temporary)
    : team_(team),
      folder_(std::move(folder)),
      path_(path_in(folder_, name)),
      temporary_(std::move(temporary)) {}

void Writer::attempt(const std::function<void()>& action) {
  try {
    action();
  } catch (...) {
    if (!std::exchange(failed_, true)) results_.add_failure(team_.rank(), current_error());
  }
}

void Writer::write(const StagedBatch& batch) {
  attempt([&] {
    // A failed save waits too. Otherwise a late copy could overwrite the next save's snapshot.
    await_copies(batch);
    if (failed_ || abandoned()) return;
    const Tracer::Span span(team_.tracer(), "checkpoint write");
    for (const WriteItem& item : batch.items) write_item(item);
    if (batch.fetch) write(batch.fetch());
    if (batch.release) batch.release();
  });
}

// This loop needs no deadline: the thread that waits for the save has one, and fails the team.
void Writer::await_copies(const StagedBatch& batch) const {
  for (const std::shared_ptr<Event>& copy : batch.copies) {
    while (!copy->done() && !team_.monitor().failed()) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

void Writer::open_file() {
  // Some network file systems take a moment to show a new file to other nodes.
  for (const double deadline = running_time() + 5; !file_.is_open();) {
    try {
      // Without O_CREAT, a rank that does not see rank 0's file fails instead of writing its own.
      file_ = File(path_, O_WRONLY);
    } catch (const IoError& error) {
      if (error.number != ENOENT || team_.rank() == 0 || abandoned() || running_time() > deadline)
        throw;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }
}

// The write, the hash and the search for NaN each read the data. In pieces that fit the cache, only
// the first of them waits for memory.
void Writer::write_item(const WriteItem& item) {
  constexpr std::int64_t piece_bytes = 8 * checksum_block_bytes;
  for (WriteItem rest = item; rest.bytes > 0;)
    write_piece(rest.take_front(std::min(rest.bytes, piece_bytes)));
  if (item.action == WriteItem::Action::write && item.bytes >= mib)
    file_.start_writeback(item.bytes, item.offset);
}

void Writer::write_piece(const WriteItem& piece) {
  using Action = WriteItem::Action;
  const std::vector<std::uint64_t> checksums = checksums_of(piece);
  if (piece.compared) add_to_digest(digests_, piece, checksums);
  if (piece.action == Action::hash) return;
  if (!all_finite(piece.data, piece.bytes, piece.type)) results_.add_non_finite(piece.array);

  if (piece.action == Action::send) {
    results_.add_fragment(piece.checksum, piece.offset,
                          bytes_of(std::span(piece.data, piece.bytes)));
  } else {
    results_.add_checksums(piece.checksum, checksums);
    open_file();
    file_.write(piece.data, piece.bytes, piece.offset);
  }
}

void Writer::close(const Digests& hashed) {
  const Tracer::Span span(team_.tracer(), "checkpoint sync");
  attempt([&] {
    for (const auto& [array, digest] : hashed) digests_[array] += digest;
    for (const auto& [array, digest] : digests_) results_.add_digest(team_.rank(), array, digest);
    File file = std::move(file_);
    if (file.is_open() && !failed_ && !abandoned()) file.finish();
  });
}

void Writer::complete_file(const MergedResults& merged, const FileLayout& layout) {
  // Opened afresh, so that an NFS client drops what it cached of pages that others have written.
  File file(path_, O_WRONLY);
  layout.copy_to(file);
  merged.write_fragments(file);
  file.write(merged.checksums().data(), layout.blocks() * 8, layout.checksums_offset());
  file.finish();
}

const std::string& Writer::path_to_commit() const {
  if (abandoned()) fail(ErrorCode::peer_failed, "the team failed before the commit");
  return path_;
}

void Writer::commit(std::int64_t step) { publish(path_to_commit(), folder_, step); }

}  // namespace lockstep::detail::inline checkpoint
