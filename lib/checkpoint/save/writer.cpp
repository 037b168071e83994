#include "checkpoint/save/writer.hpp"

#include <fcntl.h>

#include <algorithm>

namespace lockstep::detail {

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
    for (const WriteItem& item : batch.items) {
      if (item.fragment) {
        results_.add_fragment(item.checksum, item.offset,
                              bytes_of(std::span(item.data, item.bytes)));
      } else {
        write_blocks(item);
      }
    }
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

void Writer::write_blocks(const WriteItem& item) {
  // Without O_CREAT, a rank that does not see rank 0's file fails instead of writing its own.
  if (!file_.is_open()) file_ = File(path_, O_WRONLY);
  file_.write(item.data, item.bytes, item.offset);
  if (item.bytes >= mib) file_.start_writeback(item.bytes, item.offset);

  std::vector<std::uint64_t> checksums;
  for (std::int64_t at = 0; at < item.bytes; at += checksum_block_bytes) {
    checksums.push_back(
        checksum_of(item.data + at, std::min(checksum_block_bytes, item.bytes - at)));
  }
  results_.add_checksums(item.checksum, checksums);
}

void Writer::close() {
  const Tracer::Span span(team_.tracer(), "checkpoint sync");
  attempt([&] {
    File file = std::move(file_);
    if (file.is_open() && !failed_ && !abandoned()) file.finish();
  });
}

void Writer::commit(std::string_view results, const FileLayout& layout, std::int64_t step,
                    std::int64_t keep) {
  const Tracer::Span span(team_.tracer(), "checkpoint commit");
  const std::unique_ptr<TemporaryFile> removed_on_failure = std::move(temporary_);
  const MergedResults merged(results, layout.blocks(), team_.monitor().hosts());

  // Opened afresh, so that an NFS client drops what it cached of pages that others have written.
  File file(path_, O_WRONLY);
  layout.copy_to(file);
  merged.write_fragments(file);
  file.write(merged.checksums().data(), layout.blocks() * 8, layout.checksums_offset());
  file.finish();

  if (abandoned()) fail(ErrorCode::peer_failed, "the team failed before the commit");
  publish(path_, folder_, step);
  pruned_ = prune(folder_, keep);
}

}  // namespace lockstep::detail
