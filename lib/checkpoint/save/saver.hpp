#pragma once

#include <lockstep/checkpoints.hpp>

#include <atomic>
#include <mutex>

#include "checkpoint/distributed/redistribution.hpp"
#include "checkpoint/folder_lock.hpp"
#include "checkpoint/save/gpu_staging.hpp"
#include "checkpoint/save/retention.hpp"
#include "checkpoint/save/writer.hpp"

namespace lockstep::detail::inline checkpoint {

/// Saves checkpoints to one folder, one at a time: the part that runs on the caller's thread.
class Saver {
 public:
  /// Collective. Locks the folder, and checks that every rank sees it. The limits of
  /// `options` have been filled in from the settings.
  Saver(TeamState& team, std::string folder, const CheckpointOptions& options,
        Redistribution& redistribution);

  /// Collective, after `finish`. Takes the snapshot, and leaves the rest to the writer thread.
  void start(std::int64_t step, std::optional<double> score, const Registry::Listing& listing);
  /// After `finish`, ahead of a change to the folder. The next save looks at the folder again.
  void forget_folder();
  /// Collective, after `finish`. Makes `step` the folder's newest, and sets later files aside.
  void rewind(std::int64_t step);
  /// Moves the save in flight along, and never blocks. Ranks learn the outcome at different steps,
  /// so a failure is kept for `finish`, where all can throw it together.
  void poll();
  /// The same for a hook that may not throw. The next `poll` or `finish` throws the error instead.
  void poll_quietly() noexcept;
  /// Collective. Waits for the commit of the save in flight, if there is one.
  void finish();
  /// The same for a destructor. If the team can no longer communicate, it throws that the save is
  /// lost.
  void finish_at_teardown();
  /// Whether a save is in flight, and this rank does not know its outcome yet.
  [[nodiscard]] bool busy() const { return writer_ && !completed_; }
  /// The step that this rank has learnt to be committed since the last call, if there is one.
  [[nodiscard]] std::optional<std::int64_t> take_committed();
  /// Drops the save in flight without communicating. False if the writer thread is stuck, in which
  /// case neither this object nor the team may be destroyed.
  bool stop();

 private:
  void acquire_lock();
  /// On rank 0. Finishes any rewind that was interrupted, and reads what the folder holds.
  void survey_folder();
  /// Rank 0's part of `make_writer`.
  std::unique_ptr<TemporaryFile> lay_out(std::int64_t step, std::optional<double> score,
                                         const Registry::Listing& listing);
  std::shared_ptr<Writer> make_writer(std::int64_t step, std::optional<double> score,
                                      const Registry::Listing& listing);
  /// Collective. Stages all that this rank writes, and returns the digests of what it only
  /// compares.
  Digests take_snapshot(const std::vector<TrackedArray>& arrays);
  /// Collective. Stages the ranges of decomposed arrays whose elements come from several ranks.
  void stage_exchanged(const std::vector<TrackedArray>& arrays);
  void cancel();
  /// Waits until the writer has finished another job, or the save is over.
  void await_progress();
  Task complete(std::int64_t step, Worker::Result closed);
  Task commit(std::int64_t step, std::string results, std::string& outcome);
  /// Rank 0's last job on the writer thread.
  void commit_file(Writer& writer, std::int64_t step, std::string_view results);

  TeamState& team_;
  const std::string folder_;
  Redistribution& redistribution_;
  const CheckpointOptions options_;
  // Only rank 0 uses these four.
  std::optional<FolderLock> lock_;
  std::optional<Retention> retention_;  ///< Empty from `forget_folder` until the next save.
  Labels labels_;                       ///< Of the save in flight.
  CopyCheck copy_check_;
  Comm comm_;

  std::optional<std::uint64_t> signature_;  ///< Of the arrays that the next two were made for.
  std::optional<FileLayout> layout_;        ///< On rank 0.
  std::vector<Placement> placements_;
  GpuStaging gpu_staging_;
  Staging staging_;

  std::shared_ptr<Writer> writer_;  ///< From `start` to `finish`, so on all ranks or on none.
  std::int64_t step_ = -1;
  Task completion_;
  std::atomic<bool> completed_ = false;
  std::atomic<std::int64_t> committed_ = -1;  ///< For `take_committed`.
  std::optional<Error> failure_;
  std::mutex polling_;
  /// From `start` to `finish`. A rank that returns from `main` waits for the commit, while the
  /// others wait for that rank in their next call.
  std::shared_ptr<void> wait_hook_;
  Worker worker_;  ///< Last, since its jobs use all of the above.
};

}  // namespace lockstep::detail::inline checkpoint
