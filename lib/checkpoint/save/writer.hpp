#pragma once

#include <atomic>
#include <optional>

#include "checkpoint/folder.hpp"
#include "checkpoint/format/layout.hpp"
#include "checkpoint/save/staging.hpp"
#include "checkpoint/save/write_results.hpp"

namespace lockstep::detail {

/// Writes this rank's part of one checkpoint, and on rank 0 commits the file. It runs on the writer
/// thread, and so calls neither MPI nor HDF5.
class Writer {
 public:
  /// On rank 0 `temporary` owns the file called `name`. Elsewhere it is null.
  Writer(TeamState& team, std::string folder, const std::string& name,
         std::unique_ptr<TemporaryFile> temporary);

  /// Turns the remaining calls into no-ops. Any thread may call it.
  void cancel() { cancelled_ = true; }

  // Every rank calls these. They record a failure in the results, and do not throw it.

  void write(const StagedBatch& batch);
  /// Syncs what this rank wrote.
  void close();
  [[nodiscard]] std::string take_results() { return results_.take(); }

  // Rank 0 then calls these.

  /// Completes the file from the results of all ranks, renames it, and prunes the folder.
  void commit(std::string_view results, const FileLayout& layout, std::int64_t step,
              std::int64_t keep);
  /// Gives back the space of the checkpoints that were pruned.
  void release_pruned() { pruned_.clear(); }

 private:
  void attempt(const std::function<void()>& action);
  void await_copies(const StagedBatch& batch) const;
  void write_blocks(const WriteItem& item);
  [[nodiscard]] bool abandoned() const { return cancelled_ || team_.monitor().failed(); }

  TeamState& team_;
  std::string folder_;
  std::string path_;
  std::unique_ptr<TemporaryFile> temporary_;
  File file_;
  WriteResults results_;
  bool failed_ = false;
  std::atomic<bool> cancelled_ = false;
  std::vector<File> pruned_;
};

}  // namespace lockstep::detail
