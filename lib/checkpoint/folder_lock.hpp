#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "checkpoint/format/file.hpp"

namespace lockstep::detail::inline checkpoint {

/// The right to save to a folder, which one job has at a time. It is two locks on one file.
///
/// An `flock` ends with its process, but on GPFS and others it is unknown to other nodes. So the
/// holder also writes a lease into the file, and a thread renews it every second. Another job takes
/// the folder over once it has seen no renewal for the length of the lease, by its own clock.
class FolderLock {
 public:
  /// Creates the folder. `patience` is how many seconds to wait for a living holder to end.
  FolderLock(std::string folder, const std::string& host, double patience);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// Does not wait: call it again while it returns false. Throws if the holder outlives the
  /// patience.
  bool try_acquire();
  /// Throws if another job has taken the folder over, as it may while this one is suspended.
  void require_held() const;

 private:
  [[noreturn]] void fail_busy(const std::string& record) const;
  /// Whether the lock's file names no holder, or one that is gone.
  bool is_free(const std::string& record);
  /// Writes this job's lease, unless the file no longer holds `expected`.
  bool try_claim(const std::string& expected);
  [[nodiscard]] std::string lease(std::int64_t renewals) const;
  [[nodiscard]] bool is_mine(const std::string& record) const;
  void renew_until_stopped();

  const std::string folder_;
  const std::string path_;
  const std::string host_;
  const std::string machine_;  ///< Equal for processes that can see each other's IDs.
  const std::string token_;
  const double deadline_;

  std::optional<std::string> last_seen_;
  double last_change_ = 0;
  std::optional<double> claim_blocked_since_;

  File flocked_;
  bool leased_ = false;  ///< False if the lease could not be written, as on a full disk.
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread renewer_;
};

}  // namespace lockstep::detail::inline checkpoint
