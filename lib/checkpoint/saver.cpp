#include "checkpoint/saver.hpp"

#include <fcntl.h>

#include <algorithm>

#include "base/clock.hpp"

namespace lockstep::detail {
namespace {

/// A verdict is an error's code and then its message, or all zeros. Its size is fixed so that it
/// takes one broadcast.
constexpr std::size_t verdict_bytes = 2048;

void require_shared_folder(Agreement& agreement, const std::string& folder) {
  std::optional<TemporaryFile> probe;
  agreement.agree([&] {
    if (agreement.rank() == 0) probe.emplace(folder, 0);
  });
  const std::string name = agreement.broadcast(probe ? probe->name() : "", 0);
  agreement.agree([&] {
    try {
      const File seen(path_in(folder, name), O_WRONLY);
    } catch (const Error& error) {
      fail(ErrorCode::io,
           "the folder \"{}\" on {} is not the one that rank 0 has on {}: {} Checkpoints need a "
           "file system that all nodes share.",
           folder, agreement.hosts()[agreement.rank()], agreement.hosts()[0], error.message());
    }
  });
}

/// Otherwise the new checkpoint would be the first to be pruned, and the last to be restored.
void require_newest(const std::string& folder, std::int64_t step) {
  const std::vector<std::int64_t> steps = committed_steps(folder);
  if (!steps.empty() && steps.back() > step) {
    fail(ErrorCode::invalid_state,
         "cannot save step {} to \"{}\", which holds the later step {}. Restore that first, or "
         "start the new run in another folder.",
         step, folder, steps.back());
  }
}

void require_no_capture(Device& device, const std::vector<FilePiece>& pieces) {
  std::optional<Stream> checked;
  for (const FilePiece& piece : pieces) {
    if (piece.space != Space::device || std::exchange(checked, piece.stream) == piece.stream) {
      continue;
    }
    if (device.capturing(piece.stream)) {
      fail(ErrorCode::invalid_state, "a save cannot be captured in a CUDA graph");
    }
  }
}

}  // namespace

Saver::Saver(TeamState& team, std::string folder, std::int64_t keep, std::int64_t staging_bytes)
    : team_(team), folder_(std::move(folder)), keep_(keep), staging_(team, staging_bytes) {
  Monitor& monitor = team_.monitor();
  team_.agreement().agree([&] {
    if (team_.rank() != 0) return;
    lock_.emplace(folder_, monitor.hosts()[0], std::min(5.0, monitor.watchdog().timeout() / 8));
  });
  require_shared_folder(team_.agreement(), folder_);
  comm_ = monitor.comm().duplicate();
}

std::unique_ptr<TemporaryFile> Saver::lay_out(std::int64_t step,
                                              const Inventory::Listing& listing) {
  const Tracer::Span span(team_.tracer(), "checkpoint layout");
  require_newest(folder_, step);
  if (!signature_) {
    require_distinct_paths(listing.arrays);
    std::vector<ArrayInfo> stored;
    stored.reserve(listing.arrays.size());
    for (const TrackedArray& array : listing.arrays) stored.push_back(array.stored);
    placements_ = layout_.emplace(stored, team_.size()).placements();
  }
  layout_->stamp(step);
  return std::make_unique<TemporaryFile>(folder_, layout_->file_bytes());
}

std::shared_ptr<Draft> Saver::open_draft(std::int64_t step, const Inventory::Listing& listing) {
  if (signature_ != listing.signature) signature_.reset();
  std::unique_ptr<TemporaryFile> temporary;
  Packer packer;
  team_.agreement().agree([&] {
    if (team_.rank() != 0) return;
    temporary = lay_out(step, listing);
    packer(temporary->name());
    if (!signature_) packer(placements_);
  });
  const std::string message = team_.agreement().broadcast(packer.take(), 0);
  Unpacker unpack(message);
  std::string name;
  unpack(name);
  if (!signature_) unpack(placements_);
  signature_ = listing.signature;
  return std::make_shared<Draft>(team_, folder_, name, std::move(temporary));
}

void Saver::start(std::int64_t step, const Inventory::Listing& listing) {
  draft_ = open_draft(step, listing);
  try {
    team_.agreement().agree([&] {
      const std::vector<FilePiece> pieces =
          cut_pieces(listing.arrays, placements_, team_.rank(), team_.size());
      require_no_capture(team_.device(), pieces);
      staging_.snapshot(pieces, [&](Batch batch) {
        return worker_.submit([draft = draft_, batch = std::move(batch)] { draft->write(batch); });
      });
    });
    // Proves that no update in the snapshot used a partial sum. The copies are queued by now, so
    // the GPU has work while the host waits here.
    team_.streams().drain();
  } catch (...) {
    drop_draft();
    throw;
  }
  concluding_ = conclude(step, worker_.submit([draft = draft_] { draft->close(); }));
}

Task Saver::conclude(std::int64_t step, Worker::Result closed) {
  co_await until([&] { return ready_within(closed, 0); });
  closed.get();
  std::string reports = draft_->take_report();
  Task gathering = gather_reports(comm_, reports);
  co_await gathering;

  std::string verdict;
  Task committing = team_.rank() == 0 ? commit(step, std::move(reports), verdict) : Task();
  co_await committing;
  verdict.resize(verdict_bytes - 1);
  verdict += '\0';
  Pending told = comm_.broadcast(verdict, 0);
  co_await told;
  if (const std::string_view heard = told.bytes(); heard[0] != 0) {
    failure_.emplace(static_cast<ErrorCode>(heard[0]), &heard[1]);
  }
}

Task Saver::commit(std::int64_t step, std::string reports, std::string& verdict) {
  const Worker::Result committed =
      worker_.submit([this, step, draft = draft_, reports = std::move(reports)] {
        draft->commit(reports, *layout_, step, keep_);
      });
  worker_.submit([draft = draft_] { draft->release_pruned(); });
  co_await until([&] { return ready_within(committed, 0); });
  try {
    committed.get();
  } catch (...) {
    const Error error = current_error();
    verdict = fmt::format("{}step {} was not saved, and earlier checkpoints are intact: {}",
                          static_cast<char>(error.code()), step, error.message());
  }
}

void Saver::poll() {
  if (!draft_ || failure_ || !team_.monitor().usable()) return;
  // The call that throws it may be hours away.
  if (concluding_.poll() && failure_ && team_.rank() == 0) warn(failure_->message());
}

bool Saver::await_progress() {
  Monitor& monitor = team_.monitor();
  const std::int64_t jobs_done = worker_.jobs_done();
  const double start = now();
  bool done = false;
  bool warned = false;
  monitor.wait(
      [&] {
        done = concluding_.poll();
        // A roll call cannot tell whose disk is stuck, since every rank is waiting here.
        if (!done && !worker_.idle_within(1e-3) &&
            now() - start > monitor.watchdog().timeout() / 4 && !std::exchange(warned, true)) {
          warn(fmt::format("{} has been in one write to \"{}\" for {:.3g} s", monitor.who(),
                           folder_, now() - start));
        }
        return done || worker_.jobs_done() != jobs_done;
      },
      "a checkpoint to reach the disk");
  return done;
}

void Saver::finish() {
  if (!draft_) return;
  // A large save may take longer than the timeout, so each job of the writer starts that anew.
  for (bool done = false; !done;) done = await_progress();
  concluding_ = {};
  draft_.reset();
  if (failure_) throw Error(*std::exchange(failure_, {}));
}

// The writer thread gets the last reference, because removing the file may block.
void Saver::drop_draft() {
  concluding_ = {};
  draft_->cancel();
  worker_.submit([draft = std::move(draft_)] {});
}

bool Saver::stop() {
  if (draft_) {
    comm_.abandon();
    drop_draft();
  }
  Monitor& monitor = team_.monitor();
  return worker_.idle_within(monitor.failed() ? team_.settings().grace
                                              : monitor.watchdog().timeout());
}

}  // namespace lockstep::detail
