#pragma once

#include <atomic>
#include <optional>

#include "checkpoint/folder.hpp"
#include "checkpoint/layout.hpp"
#include "checkpoint/report.hpp"
#include "checkpoint/staging.hpp"

namespace lockstep::detail {

/// One checkpoint on its way to the disk, as a rank's writer thread sees it. Nothing here calls MPI
/// or HDF5.
class Draft {
 public:
  /// On rank 0 `temporary` owns the file called `name`. Elsewhere it is null.
  Draft(TeamState& team, std::string folder, const std::string& name,
        std::unique_ptr<TemporaryFile> temporary);

  /// Makes what is left of the work do nothing. Any thread may call it.
  void cancel() { cancelled_ = true; }

  // On every rank. A failure is not thrown: it goes into the report.

  void write(const Batch& batch);
  /// Syncs what this rank wrote.
  void close();
  [[nodiscard]] std::string take_report() { return report_.take(); }

  // Then on rank 0.

  /// Completes the file from the reports of all ranks, names it, and prunes the folder.
  void commit(std::string_view reports, const FileLayout& layout, std::int64_t step,
              std::int64_t keep);
  /// Gives back the space of the checkpoints that were pruned.
  void release_pruned() { pruned_.clear(); }

 private:
  void attempt(const std::function<void()>& action);
  void await_copies(const Batch& batch) const;
  void write_blocks(const FilePiece& piece);
  [[nodiscard]] bool abandoned() const { return cancelled_ || team_.monitor().failed(); }

  TeamState& team_;
  std::string folder_;
  std::string path_;
  std::unique_ptr<TemporaryFile> temporary_;
  File file_;
  Report report_;
  bool failed_ = false;
  std::atomic<bool> cancelled_ = false;
  std::vector<File> pruned_;
};

}  // namespace lockstep::detail
