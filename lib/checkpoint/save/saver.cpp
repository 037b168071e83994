#include "checkpoint/save/saver.hpp"

#include <algorithm>

#include "base/clock.hpp"
#include "checkpoint/rewind.hpp"
#include "checkpoint/shared_folder.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// Rank 0 broadcasts a save's outcome: an encoded error, or zeros for success. The size
/// is fixed so that one broadcast is enough.
constexpr std::size_t outcome_bytes = 2048;

/// Refuses a step below the folder's newest, which would be pruned first and never restored.
void require_newest(const std::string& folder, std::int64_t step) {
  const std::vector<std::int64_t> steps = committed_steps(folder);
  if (!steps.empty() && steps.back() > step) {
    fail(ErrorCode::invalid_state,
         "cannot save step {} to \"{}\", which holds the later step {}. Restore that first, "
         "rewind to an earlier step, or start anew with the option fresh or in another folder. To "
         "keep the best model, give save a score.",
         step, folder, steps.back());
  }
}

void require_no_capture(Device& device, const std::vector<TrackedArray>& arrays) {
  std::optional<Stream> checked;
  for (const TrackedArray& array : arrays) {
    if (array.space != Space::device || std::exchange(checked, array.stream) == array.stream) {
      continue;
    }
    if (device.capturing(array.stream)) {
      fail(ErrorCode::invalid_state, "a save cannot be captured in a CUDA graph");
    }
  }
}

/// The bytes that reach this rank from the exchange of decomposed arrays, or that `items` have.
std::int64_t bytes_to_stage(const std::vector<TrackedArray>& arrays,
                            const std::vector<WriteItem>& items, int rank) {
  std::int64_t bytes = 0;
  for (const WriteItem& item : items) bytes += item.bytes;
  for (const TrackedArray& array : arrays) {
    if (!array.subarray) continue;
    const Decomposition& decomposition = array.subarray->decomposition();
    bytes += decomposition.exchanged(rank).size() * decomposition.width();
  }
  return bytes;
}

/// Hashes the items in host memory that are only compared, and removes them. That is quicker than
/// staging them, and takes no memory.
Digests hash_in_place(std::vector<WriteItem>& items) {
  Digests digests;
  const auto in_place = [](const WriteItem& item) {
    return item.action == WriteItem::Action::hash && item.space == Space::host;
  };
  for (const WriteItem& item : items) {
    if (in_place(item)) add_to_digest(digests, item, checksums_of(item));
  }
  std::erase_if(items, in_place);
  return digests;
}

}  // namespace

Saver::Saver(TeamState& team, std::string folder, const CheckpointOptions& options,
             Redistribution& redistribution)
    : team_(team),
      folder_(std::move(folder)),
      redistribution_(redistribution),
      options_(options),
      gpu_staging_(team.device(), options.gpu_staging_bytes),
      staging_(team, options.staging_bytes, [] { return open_host()->free_bytes(); }) {
  Monitor& monitor = team_.monitor();
  acquire_lock();
  require_shared_folder(team_.agreement(), folder_);
  team_.agreement().agree([&] {
    worker_.start();
    if (team_.rank() != 0) return;
    if (options.fresh) rewind_to_start(folder_);
    survey_folder();
  });
  comm_ = monitor.comm().duplicate();
}

// Every attempt is a collective of its own, so waiting for a lease does not run into the deadline.
void Saver::acquire_lock() {
  Agreement& agreement = team_.agreement();
  // The ranks of a job that was just killed may need a moment to die.
  const double patience = std::min(5.0, team_.monitor().watchdog().timeout() / 8);
  for (bool held = false;; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    agreement.agree([&] {
      if (team_.rank() != 0) return;
      if (!lock_) lock_.emplace(folder_, agreement.hosts()[0], patience);
      held = lock_->try_acquire();
    });
    if (agreement.allreduce(held ? 1 : 0, MPI_MAX) != 0) return;
  }
}

void Saver::survey_folder() {
  finish_rewind(folder_);
  retention_.emplace(folder_, options_.keep, options_.keep_every);
}

void Saver::forget_folder() {
  // The last job of a save uses `retention_`, and may outlast the commit.
  team_.monitor().wait([&] { return worker_.idle_within(1e-3); },
                       "the disk to free a pruned checkpoint");
  retention_.reset();
}

void Saver::rewind(std::int64_t step) {
  forget_folder();
  team_.agreement().agree([&] {
    if (team_.rank() != 0) return;
    lock_->require_held();
    rewind_to(folder_, step);
  });
}

std::unique_ptr<TemporaryFile> Saver::lay_out(std::int64_t step, std::optional<double> score,
                                              const Registry::Listing& listing) {
  const Tracer::Span span(team_.tracer(), "checkpoint layout");
  lock_->require_held();
  if (!retention_) survey_folder();
  require_newest(folder_, step);
  if (!signature_) {
    require_distinct_paths(listing.arrays);
    std::vector<ArrayInfo> stored;
    stored.reserve(listing.arrays.size());
    for (const TrackedArray& array : listing.arrays) stored.push_back(array.stored);
    placements_ = layout_.emplace(stored, team_.size()).placements();
  }
  labels_ = retention_->label(step, score);
  layout_->set_step(step, labels_);
  return std::make_unique<TemporaryFile>(folder_, TemporaryFile::Kind::checkpoint,
                                         layout_->file_bytes());
}

std::shared_ptr<Writer> Saver::make_writer(std::int64_t step, std::optional<double> score,
                                           const Registry::Listing& listing) {
  if (signature_ != listing.signature) signature_.reset();
  std::unique_ptr<TemporaryFile> temporary;
  Packer packer;
  team_.agreement().agree([&] {
    if (team_.rank() != 0) return;
    temporary = lay_out(step, score, listing);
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

void Saver::start(std::int64_t step, std::optional<double> score,
                  const Registry::Listing& listing) {
  writer_ = make_writer(step, score, listing);
  step_ = step;
  completed_ = false;
  Digests hashed;
  try {
    hashed = take_snapshot(listing.arrays);
    // A failed collective can leave a partial sum, so confirm that all before the snapshot
    // succeeded. The copies are already queued, which keeps the GPU busy meanwhile.
    team_.streams().drain();
  } catch (...) {
    cancel();
    throw;
  }
  staging_.hand_over();
  completion_ =
      complete(step, worker_.submit([writer = writer_, hashed] { writer->close(hashed); }));
  wait_hook_ = team_.monitor().on_long_wait([this] { poll_quietly(); });
}

Digests Saver::take_snapshot(const std::vector<TrackedArray>& arrays) {
  if (std::ranges::any_of(arrays, needs_exchange)) redistribution_.prepare();
  const Staging::Write write = [this](StagedBatch batch) {
    return worker_.submit([writer = writer_, batch = std::move(batch)] { writer->write(batch); });
  };
  std::vector<WriteItem> items;
  std::vector<WriteItem> on_gpu;
  Digests hashed;
  team_.agreement().agree([&] {
    require_no_capture(team_.device(), arrays);
    items = plan_writes(arrays, placements_, team_.rank(), team_.size());
    hashed = hash_in_place(items);
    on_gpu = gpu_staging_.take_fitting(items);
    staging_.begin(bytes_to_stage(arrays, items, team_.rank()), redistribution_.held_bytes(),
                   write);
  });
  stage_exchanged(arrays);
  team_.agreement().agree([&] {
    // The host's part may wait for its own buffers to be written, so nothing goes ahead of those.
    for (const WriteItem& item : items) staging_.add(item);
    gpu_staging_.snapshot(std::move(on_gpu), write);
  });
  return hashed;
}

void Saver::stage_exchanged(const std::vector<TrackedArray>& arrays) {
  try {
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      if (!needs_exchange(arrays[i])) continue;
      const auto stage = [&](ElementRange window, const ScatteredElements& elements) {
        WriteItem item = plan_range(arrays[i], i, placements_[i], window, elements);
        item.space = Space::host;
        staging_.add(item);
      };
      redistribution_.to_file(*arrays[i].subarray, arrays[i].space, arrays[i].stream, stage);
    }
  } catch (...) {
    if (!team_.monitor().failed()) team_.monitor().give_up(current_error());
    throw;
  }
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
  const std::string_view received = broadcast.bytes();
  if (received[0] != 0) failure_ = decode_error(received.substr(0, received.find('\0')));
  if (!failure_) committed_ = step;
  completed_ = true;
}

Task Saver::commit(std::int64_t step, std::string results, std::string& outcome) {
  const Worker::Result committed =
      worker_.submit([this, step, writer = writer_, results = std::move(results)] {
        commit_file(*writer, step, results);
      });
  worker_.submit([this] { retention_->release_pruned(); });
  co_await until([&] { return ready_within(committed, 0); });
  try {
    committed.get();
  } catch (...) {
    const Error error = current_error();
    outcome = encode_error(
        {error.code(), fmt::format("step {} was not saved, and earlier checkpoints are intact: {}",
                                   step, error.message())});
  }
}

void Saver::commit_file(Writer& writer, std::int64_t step, std::string_view results) {
  const Tracer::Span span(team_.tracer(), "checkpoint commit");
  const std::unique_ptr<TemporaryFile> removed_on_failure = writer.take_temporary();
  // A job that took the folder over has removed this file, which is what the ranks would report.
  lock_->require_held();
  const MergedResults merged(results, layout_->blocks(), team_.monitor().hosts());
  copy_check_.run(merged.digests(), layout_->arrays(), team_.monitor().hosts());
  NonFinite non_finite;
  for (const std::int64_t array : merged.non_finite())
    non_finite.insert(layout_->arrays().at(array).path);
  retention_->require_replaceable(step, non_finite);

  writer.complete_file(merged, *layout_);
  lock_->require_held();
  retention_->keep_if_best(writer.path_to_commit(), step, labels_);
  writer.commit(step);
  retention_->prune(step, labels_, non_finite);
}

void Saver::poll() {
  const std::scoped_lock lock(polling_);
  if (!busy() || !team_.monitor().usable()) return;
  // Warn now, since the `save` or `wait` that throws the failure may be hours away.
  if (completion_.poll() && failure_ && team_.rank() == 0) warn(failure_->message());
}

void Saver::poll_quietly() noexcept {
  try {
    poll();
  } catch (...) {
    // The task keeps its error.
  }
}

std::optional<std::int64_t> Saver::take_committed() {
  const std::int64_t step = committed_.exchange(-1);
  return step >= 0 ? std::optional(step) : std::nullopt;
}

void Saver::await_progress() {
  Monitor& monitor = team_.monitor();
  const std::int64_t jobs_done = worker_.jobs_done();
  const double start = running_time();
  bool done = false;
  bool warned = false;
  monitor.wait(
      [&] {
        done = completion_.poll();
        // A roll call cannot tell whose disk is stuck, since every rank is waiting here.
        if (!done && !worker_.idle_within(1e-3) &&
            running_time() - start > monitor.watchdog().timeout() / 4 &&
            !std::exchange(warned, true)) {
          warn(fmt::format("{} has been in one write to \"{}\" for {:.3g} s", monitor.who(),
                           folder_, running_time() - start));
        }
        return done || worker_.jobs_done() != jobs_done;
      },
      "a checkpoint to reach the disk");
}

void Saver::finish() {
  wait_hook_.reset();
  if (!writer_) return;
  // A large save may outlast the timeout, so the deadline restarts after each job of the writer.
  while (!completed_) await_progress();
  completion_ = {};
  writer_.reset();
  if (failure_) throw Error(*std::exchange(failure_, {}));
}

void Saver::finish_at_teardown() {
  try {
    if (busy()) team_.monitor().check_collective();
    finish();
  } catch (const Error& error) {
    if (!busy()) throw;
    fail(error.code(),
         "the save of step {} to \"{}\" was dropped before this rank saw it committed: {}", step_,
         folder_, error.message());
  }
}

// The writer thread gets the last reference, because removing the file may block.
void Saver::cancel() {
  completion_ = {};
  writer_->cancel();
  worker_.submit([writer = std::move(writer_)] {});
}

bool Saver::stop() {
  wait_hook_.reset();
  if (writer_) {
    comm_.abandon();
    cancel();
  }
  worker_.submit([this] { lock_.reset(); });  // Releasing it is a write too, and may block.
  Monitor& monitor = team_.monitor();
  const double end =
      running_time() + (monitor.failed() ? team_.settings().grace : monitor.watchdog().timeout());
  while (!worker_.idle_within(0.1)) {
    if (running_time() > end) return false;
  }
  return true;
}

}  // namespace lockstep::detail::inline checkpoint
