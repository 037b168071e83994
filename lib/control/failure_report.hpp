#pragma once

#include <lockstep/error.hpp>

#include <mutex>
#include <optional>
#include <vector>

namespace lockstep::detail::inline control {

/// The ranks that a failure is traced to, if any.
struct Blame {
  enum class Cause {
    unknown,
    missing,  ///< They did not answer a roll call.
    died,     ///< Another rank of their node saw their process end.
    failed,   ///< They had an error of their own, or gave up.
  };

  Cause cause = Cause::unknown;
  std::vector<int> ranks = {};  ///< Ascending.
};

/// The file LOCKSTEP_FAILURE_REPORT, which tells a batch script why a team failed and where.
///
/// The ranks of a failed team cannot agree on anything, so each that has first-hand knowledge
/// offers a report. The one that stays names the fewest ranks, but some: a rank that is cut off
/// from the others blames them all. Thread-safe, and makes no MPI call.
class FailureReport {
 public:
  /// An empty path means no report. `hosts` has an entry for each rank, and must outlive this. Rank
  /// 0 of a process's first team removes the report of an earlier job.
  FailureReport(std::string path, int rank, const std::vector<std::string>& hosts);

  /// Returns within a few seconds even if the file system hangs, which may be why the team failed.
  /// After a rank's first report, only one that adds the names of ranks is written.
  void write(const Error& error, const Blame& blame) noexcept;
  /// For an error that arose on this rank. It blames this rank, unless another may be the cause.
  void write_own(const Error& error) noexcept;

 private:
  [[nodiscard]] std::string describe(const Error& error, const Blame& blame) const;

  const std::string path_;
  const int rank_;
  const std::vector<std::string>& hosts_;
  std::mutex mutex_;
  std::optional<std::size_t> ranks_named_;  ///< By this rank's last report.
};

}  // namespace lockstep::detail::inline control
