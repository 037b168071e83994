#include "checkpoint/folder_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/thread.hpp"
#include "checkpoint/folder.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

constexpr double lease_seconds = 10;
constexpr std::chrono::seconds renewal_interval(1);
/// Every record is padded to this size, so that the file is never truncated under a reader.
constexpr std::int64_t record_bytes = 256;

enum class Locking { held, busy, unsupported };

Locking try_lock(const File& file) {
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0) return Locking::held;
  if (errno == EWOULDBLOCK || errno == EINTR) return Locking::busy;
  // Lustre says ENOSYS, NFS ENOLCK, and Cray's DVS has a number of its own.
  return Locking::unsupported;
}

// These two open the file each time, because NFS makes writes visible only from a close to an open.

std::optional<std::string> read_record(const std::string& path) {
  const File file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC), path);
  std::string record(record_bytes, '\0');
  const ssize_t bytes = file.is_open() ? read(file.descriptor(), record.data(), record.size()) : -1;
  if (bytes < 0) return {};
  return record.substr(0, bytes);
}

bool write_record(const std::string& path, std::string record) {
  record.resize(record_bytes - 1, ' ');
  record += '\n';
  try {
    require_within_size_limit(record_bytes, path);
    const File file(path, O_WRONLY | O_NOFOLLOW);
    return write(file.descriptor(), record.data(), record.size()) == record_bytes;
  } catch (const IoError&) {
    return false;
  }
}

std::string holder_in(const std::string& record) {
  return record.starts_with("process ") ? record.substr(0, record.find('\n')) : "unknown";
}

std::string random_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string identify_machine(const std::string& host) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::string processes = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  if (boot.empty() || error) return random_token();
  return fmt::format("{:016x}", hash_text(host + boot + processes));
}

/// A process that has died stays a zombie until its parent asks, and may have no such parent.
bool has_died(pid_t process) {
  if (kill(process, 0) != 0 && errno == ESRCH) return true;
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
  return status.substr(status.rfind(')') + 1).starts_with(" Z");
}

}  // namespace

FolderLock::FolderLock(std::string folder, const std::string& host, double patience)
    : folder_(std::move(folder)),
      path_(path_in(folder_, ".lockstep-lock")),
      host_(host.substr(0, 100)),
      machine_(identify_machine(host)),
      token_(random_token()),
      deadline_(now() + patience) {
  create_folder(folder_);
}

FolderLock::~FolderLock() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  if (renewer_.joinable()) renewer_.join();
  if (leased_ && is_mine(read_record(path_).value_or(""))) write_record(path_, "");
  // Closing is not enough: a child that the host program has forked shares the lock.
  if (flocked_.is_open()) flock(flocked_.descriptor(), LOCK_UN);
}

bool FolderLock::try_acquire() {
  // The file is not kept open between attempts, or s3fs would go on serving its first contents.
  File file(path_, O_RDWR | O_CREAT | O_NOFOLLOW);
  const Locking locking = try_lock(file);
  const std::string record = read_record(path_).value_or("");
  if (locking == Locking::busy && now() > deadline_) fail_busy(record);
  if (locking == Locking::busy || !is_free(record) || !try_claim(record)) return false;

  flocked_ = std::move(file);
  if (leased_)
    renewer_ = start_thread("the checkpoint folder's lock", [this] { renew_until_stopped(); });
  if (locking == Locking::unsupported) {
    warn(
        fmt::format("the file system of \"{}\" has no flock, so only a lease in \"{}\" keeps a "
                    "second job from saving there too",
                    folder_, path_));
  }
  remove_temporaries(folder_);
  return true;
}

void FolderLock::fail_busy(const std::string& record) const {
  fail(ErrorCode::io,
       "another job is saving to \"{}\" ({}). Wait for it to end, choose another folder, or "
       "set CheckpointOptions::read_only if this job only restores.",
       folder_, holder_in(record));
}

std::string FolderLock::lease(std::int64_t renewals) const {
  return fmt::format("process {0} on {1}\nlease {2} {0} {3} {4} {5}\n", getpid(), host_,
                     lease_seconds, machine_, token_, renewals);
}

bool FolderLock::is_mine(const std::string& record) const {
  return record.find(token_) != std::string::npos;
}

bool FolderLock::is_free(const std::string& record) {
  std::istringstream fields(record.substr(record.find('\n') + 1));
  std::string word;
  double seconds = 0;
  pid_t process = 0;
  std::string machine;
  if (!(fields >> word >> seconds >> process >> machine) || word != "lease") return true;
  // A job that is restarted on the node where it died need not wait for its old lease.
  if (machine == machine_ && process > 0 && has_died(process)) return true;

  if (record != last_seen_) {
    if (last_seen_ && now() > deadline_) fail_busy(record);
    last_seen_ = record;
    last_change_ = now();
  }
  return now() - last_change_ > std::min(seconds, 6 * lease_seconds);
}

bool FolderLock::try_claim(const std::string& expected) {
  // Two jobs may find the folder free at the same moment. Only one of them can make this directory,
  // on any file system. One that stays was left by a job that died during these few lines.
  const std::string guard = path_in(folder_, ".lockstep-claim");
  if (mkdir(guard.c_str(), 0777) != 0 && errno == EEXIST) {
    if (!claim_blocked_since_) claim_blocked_since_ = now();
    if (now() - *claim_blocked_since_ < lease_seconds) return false;
  }
  const bool unchanged = read_record(path_).value_or("") == expected;
  if (unchanged) leased_ = write_record(path_, lease(0));
  rmdir(guard.c_str());
  return unchanged;
}

void FolderLock::require_held() const {
  const std::optional<std::string> record = read_record(path_);
  if (!leased_ || !record || is_mine(*record)) return;
  fail(ErrorCode::io,
       "another job ({}) has taken over \"{}\", because this one did not renew its lease for {} s, "
       "as when it is suspended. Save to another folder.",
       holder_in(*record), folder_, lease_seconds);
}

void FolderLock::renew_until_stopped() {
  std::unique_lock lock(mutex_);
  for (std::int64_t renewals = 1;
       !wake_.wait_for(lock, renewal_interval, [this] { return stopping_; }); ++renewals) {
    warn_on_error([&] {
      if (is_mine(read_record(path_).value_or(""))) write_record(path_, lease(renewals));
    });
  }
}

}  // namespace lockstep::detail::inline checkpoint
