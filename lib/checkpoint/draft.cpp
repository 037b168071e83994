#include "checkpoint/draft.hpp"

#include <fcntl.h>

#include <algorithm>

namespace lockstep::detail {

Draft::Draft(TeamState& team, std::string folder, const std::string& name,
             std::unique_ptr<TemporaryFile> temporary)
    : team_(team),
      folder_(std::move(folder)),
      path_(path_in(folder_, name)),
      temporary_(std::move(temporary)) {}

void Draft::attempt(const std::function<void()>& action) {
  try {
    action();
  } catch (...) {
    if (!std::exchange(failed_, true)) report_.add_failure(team_.rank(), current_error());
  }
}

void Draft::write(const Batch& batch) {
  attempt([&] {
    // Even in a save that is lost, or a late copy could land on the snapshot of the next.
    await_copies(batch);
    if (failed_ || abandoned()) return;
    const Tracer::Span span(team_.tracer(), "checkpoint write");
    for (const FilePiece& piece : batch.pieces) {
      if (piece.fragment) {
        report_.add_fragment(piece.checksum, piece.offset,
                             bytes_of(std::span(piece.data, piece.bytes)));
      } else {
        write_blocks(piece);
      }
    }
  });
}

// The deadline is kept by the thread that waits for the save, which fails the team.
void Draft::await_copies(const Batch& batch) const {
  for (const std::shared_ptr<Event>& copy : batch.copies) {
    while (!copy->done() && !team_.monitor().failed()) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

void Draft::write_blocks(const FilePiece& piece) {
  // Never created here: a rank that does not see rank 0's file must fail, not write another.
  if (!file_.is_open()) file_ = File(path_, O_WRONLY);
  file_.write(piece.data, piece.bytes, piece.offset);
  if (piece.bytes >= mib) file_.start_writeback(piece.bytes, piece.offset);

  std::vector<std::uint64_t> checksums;
  for (std::int64_t at = 0; at < piece.bytes; at += checksum_block_bytes) {
    checksums.push_back(
        checksum_of(piece.data + at, std::min(checksum_block_bytes, piece.bytes - at)));
  }
  report_.add_checksums(piece.checksum, checksums);
}

void Draft::close() {
  const Tracer::Span span(team_.tracer(), "checkpoint sync");
  attempt([&] {
    File file = std::move(file_);
    if (file.is_open() && !failed_ && !abandoned()) file.finish();
  });
}

void Draft::commit(std::string_view reports, const FileLayout& layout, std::int64_t step,
                   std::int64_t keep) {
  const Tracer::Span span(team_.tracer(), "checkpoint commit");
  const std::unique_ptr<TemporaryFile> removed_on_failure = std::move(temporary_);
  const ReportTally tally(reports, layout.blocks(), team_.monitor().hosts());

  // Opened afresh, so that an NFS client drops what it cached of pages that others have written.
  File file(path_, O_WRONLY);
  layout.copy_to(file);
  tally.write_fragments(file);
  file.write(tally.checksums().data(), layout.blocks() * 8, layout.checksums_offset());
  file.finish();

  if (abandoned()) fail(ErrorCode::peer_failed, "the team failed before the commit");
  publish(path_, folder_, step);
  pruned_ = prune(folder_, keep);
}

}  // namespace lockstep::detail
