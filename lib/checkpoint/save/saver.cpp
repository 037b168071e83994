#include "checkpoint/save/saver.hpp"

#include <fcntl.h>

#include <algorithm>

#include "base/clock.hpp"

namespace lockstep::detail {
namespace {

/// Rank 0 broadcasts a save's outcome: an error's code and message, or zeros for success. The size
/// is fixed so that one broadcast is enough.
constexpr std::size_t outcome_bytes = 2048;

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

/// Refuses a step below the folder's newest, which would be pruned first and never restored.
void require_newest(const std::string& folder, std::int64_t step) {
  const std::vector<std::int64_t> steps = committed_steps(folder);
  if (!steps.empty() && steps.back() > step) {
    fail(ErrorCode::invalid_state,
         "cannot save step {} to \"{}\", which holds the later step {}. Restore that first, or "
         "start the new run in another folder.",
         step, folder, steps.back());
  }
}

void require_no_capture(Device& device, const std::vector<WriteItem>& items) {
  std::optional<Stream> checked;
  for (const WriteItem& item : items) {
    if (item.space != Space::device || std::exchange(checked, item.stream) == item.stream) {
      continue;
    }
    if (device.capturing(item.stream)) {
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

std::unique_ptr<TemporaryFile> Saver::lay_out(std::int64_t step, const Registry::Listing& listing) {
  const Tracer::Span span(team_.tracer(), "checkpoint layout");
  require_newest(folder_, step);
  if (!signature_) {
    require_distinct_paths(listing.arrays);
    std::vector<ArrayInfo> stored;
    stored.reserve(listing.arrays.size());
    for (const TrackedArray& array : listing.arrays) stored.push_back(array.stored);
    placements_ = layout_.emplace(stored, team_.size()).placements();
  }
  layout_->set_step(step);
  return std::make_unique<TemporaryFile>(folder_, layout_->file_bytes());
}

std::shared_ptr<Writer> Saver::make_writer(std::int64_t step, const Registry::Listing& listing) {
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
  return std::make_shared<Writer>(team_, folder_, name, std::move(temporary));
}

void Saver::start(std::int64_t step, const Registry::Listing& listing) {
  writer_ = make_writer(step, listing);
  try {
    team_.agreement().agree([&] {
      const std::vector<WriteItem> items =
          plan_writes(listing.arrays, placements_, team_.rank(), team_.size());
      require_no_capture(team_.device(), items);
      staging_.snapshot(items, [&](StagedBatch batch) {
        return worker_.submit(
            [writer = writer_, batch = std::move(batch)] { writer->write(batch); });
      });
    });
    // A failed collective can leave a partial sum, so confirm that all before the snapshot
    // succeeded. The copies are already queued, which keeps the GPU busy meanwhile.
    team_.streams().drain();
  } catch (...) {
    cancel();
    throw;
  }
  completion_ = complete(step, worker_.submit([writer = writer_] { writer->close(); }));
}

Task Saver::complete(std::int64_t step, Worker::Result closed) {
  co_await until([&] { return ready_within(closed, 0); });
  closed.get();
  std::string results = writer_->take_results();
  Task gathering = gather_results(comm_, results);
  co_await gathering;

  std::string outcome;
  Task committing = team_.rank() == 0 ? commit(step, std::move(results), outcome) : Task();
  co_await committing;
  outcome.resize(outcome_bytes - 1);
  outcome += '\0';
  Pending broadcast = comm_.broadcast(outcome, 0);
  co_await broadcast;
  if (const std::string_view received = broadcast.bytes(); received[0] != 0) {
    failure_.emplace(static_cast<ErrorCode>(received[0]), &received[1]);
  }
}

Task Saver::commit(std::int64_t step, std::string results, std::string& outcome) {
  const Worker::Result committed =
      worker_.submit([this, step, writer = writer_, results = std::move(results)] {
        writer->commit(results, *layout_, step, keep_);
      });
  worker_.submit([writer = writer_] { writer->release_pruned(); });
  co_await until([&] { return ready_within(committed, 0); });
  try {
    committed.get();
  } catch (...) {
    const Error error = current_error();
    outcome = fmt::format("{}step {} was not saved, and earlier checkpoints are intact: {}",
                          static_cast<char>(error.code()), step, error.message());
  }
}

void Saver::poll() {
  if (!writer_ || failure_ || !team_.monitor().usable()) return;
  // Warn now, since the `save` or `wait` that throws the failure may be hours away.
  if (completion_.poll() && failure_ && team_.rank() == 0) warn(failure_->message());
}

bool Saver::await_progress() {
  Monitor& monitor = team_.monitor();
  const std::int64_t jobs_done = worker_.jobs_done();
  const double start = now();
  bool done = false;
  bool warned = false;
  monitor.wait(
      [&] {
        done = completion_.poll();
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
  if (!writer_) return;
  // A large save may outlast the timeout, so the deadline restarts after each job of the writer.
  for (bool done = false; !done;) done = await_progress();
  completion_ = {};
  writer_.reset();
  if (failure_) throw Error(*std::exchange(failure_, {}));
}

// The writer thread gets the last reference, because removing the file may block.
void Saver::cancel() {
  completion_ = {};
  writer_->cancel();
  worker_.submit([writer = std::move(writer_)] {});
}

bool Saver::stop() {
  if (writer_) {
    comm_.abandon();
    cancel();
  }
  Monitor& monitor = team_.monitor();
  return worker_.idle_within(monitor.failed() ? team_.settings().grace
                                              : monitor.watchdog().timeout());
}

}  // namespace lockstep::detail
