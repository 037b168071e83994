#include "checkpoint/format/file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/shape.hpp"
#include "checkpoint/format/damage.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

std::string_view remedy_for(int code) {
  switch (code) {
    case ENOSPC:
    case EDQUOT:
      return " Free some space: a save needs room for one checkpoint more than are kept.";
    case EFBIG:
      return " Raise the limit on the size of a file (ulimit -f).";
    case EROFS:
    case EACCES:
      return " Check its permissions. To restore from a folder that cannot be written, set "
             "CheckpointOptions::read_only.";
    default:
      return "";
  }
}

struct stat status_of(const File& file) {
  struct stat status = {};
  if (fstat(file.descriptor(), &status) != 0) fail_io(errno, "examine", file.path());
  return status;
}

}  // namespace

void fail_io(int code, std::string_view action, const std::string& path) {
  throw IoError(code, fmt::format("cannot {} \"{}\": {}.{}", action, path,
                                  std::generic_category().message(code), remedy_for(code)));
}

void require_within_size_limit(std::int64_t bytes, const std::string& path) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(bytes) > limit.rlim_cur) {
    fail_io(EFBIG, "write", path);
  }
}

File::File(std::string path, int flags) : path_(std::move(path)) {
  do {
    descriptor_ = open(path_.c_str(), flags | O_CLOEXEC, 0666);
  } while (descriptor_ < 0 && errno == EINTR);
  if (descriptor_ < 0) fail_io(errno, (flags & O_CREAT) != 0 ? "create" : "open", path_);
}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (is_open()) close(descriptor_);
}

File File::to_read(const std::string& path) {
  File file(path, O_RDONLY | O_NONBLOCK);
  if (!S_ISREG(status_of(file).st_mode)) fail(ErrorCode::io, "\"{}\" is not a regular file", path);
  return file;
}

std::int64_t File::size() const { return status_of(*this).st_size; }

void File::read(void* data, std::int64_t bytes, std::int64_t offset) const {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t moved = pread(descriptor_, advance(data, done), bytes - done, offset + done);
    if (moved < 0 && errno != EINTR) fail_io(errno, "read", path_);
    if (moved == 0) fail_damaged(path_, fmt::format("it ends before byte {}", offset + bytes));
    if (moved > 0) done += moved;
  }
}

void File::write(const void* data, std::int64_t bytes, std::int64_t offset) const {
  require_within_size_limit(offset + bytes, path_);
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t moved = pwrite(descriptor_, advance(data, done), bytes - done, offset + done);
    if (moved < 0 && errno != EINTR) fail_io(errno, "write", path_);
    if (moved == 0) fail_io(ENOSPC, "write", path_);
    if (moved > 0) done += moved;
  }
}

void File::resize(std::int64_t bytes) const {
  require_within_size_limit(bytes, path_);
  if (ftruncate(descriptor_, bytes) != 0) fail_io(errno, "extend", path_);
}

void File::start_writeback(std::int64_t bytes, std::int64_t offset) const {
  // Only a hint: without a flag that waits, it leaves any write error for fsync to report.
  (void)sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::finish() {
  // EINVAL comes from file systems that have nothing to sync, as many have for a folder.
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_io(errno, "sync", path_);
  if (close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) fail_io(errno, "close", path_);
}

}  // namespace lockstep::detail::inline checkpoint
