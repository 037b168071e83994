#pragma once

#include <atomic>
#include <optional>

#include "checkpoint/folder.hpp"
#include "checkpoint/format/layout.hpp"
#include "checkpoint/save/staging.hpp"
#include "checkpoint/save/write_results.hpp"

namespace lockstep::detail::inline checkpoint {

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
  /// Syncs what this rank wrote. `hashed` covers the items that did not pass through `write`.
  void close(const Digests& hashed);
  [[nodiscard]] std::string take_results() { return results_.take(); }

  // Rank 0 then calls these.

  /// The file is removed with the result, unless it has been committed by then.
  [[nodiscard]] std::unique_ptr<TemporaryFile> take_temporary() { return std::move(temporary_); }
  /// Adds the metadata and the results of all ranks to the file, and syncs it.
  void complete_file(const MergedResults& merged, const FileLayout& layout);
  /// The file's path until the commit. It throws if the save has been abandoned.
  [[nodiscard]] const std::string& path_to_commit() const;
  /// Gives the file its checkpoint's name.
  void commit(std::int64_t step);

 private:
  void attempt(const std::function<void()>& action);
  void await_copies(const StagedBatch& batch) const;
  void write_item(const WriteItem& item);
  void write_piece(const WriteItem& piece);
  void open_file();
  [[nodiscard]] bool abandoned() const { return cancelled_ || team_.monitor().failed(); }

  TeamState& team_;
  std::string folder_;
  std::string path_;
  std::unique_ptr<TemporaryFile> temporary_;
  File file_;
  WriteResults results_;
  Digests digests_;
  bool failed_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace lockstep::detail::inline checkpoint
