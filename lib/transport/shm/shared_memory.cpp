#include "transport/shm/shared_memory.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <array>
#include <random>
#include <utility>

#include "base/settings.hpp"

namespace lockstep::detail::inline transport {
namespace {

/// MPI's own segments are sparse, and a full /dev/shm would end their users with SIGBUS.
constexpr std::int64_t headroom_per_rank = 4 * mib;

/// A file in /dev/shm. Its maker removes the name as early as it can, so a killed job leaves none.
class Segment {
 public:
  Segment() = default;
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment() {
    unlink();
    if (file_ >= 0) close(file_);
  }

  static std::string name_for(std::int64_t key) { return fmt::format("/lockstep-{:x}", key); }

  /// Returns the key with which others attach, or 0 if there is no room.
  std::int64_t create(std::int64_t bytes, std::int64_t headroom) {
    // Growing a file past `ulimit -f` raises a signal that kills the process.
    if (rlimit limit{};
        getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(bytes, limit.rlim_cur))
      return 0;
    const std::int64_t key = (std::int64_t{getpid()} << 32) | std::random_device()();
    file_ = shm_open(name_for(key).c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
    if (file_ < 0) return 0;
    name_ = name_for(key);
    struct statvfs space{};
    const bool limited = fstatvfs(file_, &space) == 0 && space.f_blocks > 0;
    if (limited && std::cmp_less(space.f_bavail * space.f_frsize, bytes + headroom)) return 0;
    return ftruncate(file_, bytes) == 0 ? key : 0;
  }

  bool attach(std::int64_t key) {
    if (file_ < 0) file_ = shm_open(name_for(key).c_str(), O_RDWR, 0);
    return file_ >= 0;
  }

  void unlink() {
    if (!name_.empty()) shm_unlink(std::exchange(name_, {}).c_str());
  }

  /// Takes the pages now, when a lack of them is an error rather than a signal.
  [[nodiscard]] bool reserve(std::int64_t offset, std::int64_t bytes) const {
    constexpr std::int64_t stretch = 16 * mib;  // A signal undoes the whole of one call.
    for (std::int64_t at = 0; at < bytes;) {
      const int error = posix_fallocate(file_, offset + at, std::min(stretch, bytes - at));
      if (error != 0 && error != EINTR) return false;
      if (error == 0) at += stretch;
    }
    return true;
  }

  [[nodiscard]] std::shared_ptr<void> map(std::int64_t bytes) const {
    void* const base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
    if (base == MAP_FAILED) return nullptr;
    return {base, [bytes](void* mapped) { munmap(mapped, bytes); }};
  }

 private:
  int file_ = -1;
  std::string name_;
};

}  // namespace

/// A rank can be one barrier ahead of another, but not two, so two tokens are enough.
struct SharedMemory::Flag {
  std::atomic<std::uint64_t> generation;
  std::array<std::uint64_t, 2> tokens;
};

Task SharedMemory::open() {
  co_await allocate(flags_, sizeof(Flag), "transport");
  if (usable()) flag_stride_ = strides_.at(flags_.get());
}

Task SharedMemory::allocate(Memory& result, std::int64_t bytes, std::string_view purpose) {
  const std::int64_t stride = round_up(std::max<std::int64_t>(bytes, 1), sysconf(_SC_PAGESIZE));
  Segment segment;
  std::int64_t key = rank() == 0 ? segment.create(stride * size(), headroom_per_rank * size()) : 0;
  co_await node_.agree_on(key, MPI_MAX);
  if (key == 0) co_return;

  std::int64_t attached = segment.attach(key) ? 1 : 0;
  co_await node_.agree_on(attached, MPI_MIN);
  segment.unlink();
  if (attached == 0) co_return;

  // Each rank reserves its own part, which puts the pages on its own NUMA node.
  std::shared_ptr<void> mapping;
  if (segment.reserve(stride * rank(), stride)) mapping = segment.map(stride * size());
  std::int64_t mapped = mapping ? 1 : 0;
  co_await node_.agree_on(mapped, MPI_MIN);
  if (mapped == 0) co_return;

  void* const mine = advance(mapping.get(), stride * rank());
  result = tracker_.track(mine, bytes, Space::host, purpose, [this, mapping](void* data) mutable {
    const std::scoped_lock lock(strides_mutex_);
    strides_.erase(data);
    mapping.reset();
  });
  const std::scoped_lock lock(strides_mutex_);
  strides_[mine] = stride;
}

std::byte* SharedMemory::peer(int rank, const void* mine) const {
  const std::scoped_lock lock(strides_mutex_);
  const std::int64_t stride = std::prev(strides_.upper_bound(mine))->second;
  return advance(const_cast<void*>(mine), (rank - this->rank()) * stride);
}

SharedMemory::Flag& SharedMemory::flag(int rank) const {
  return *static_cast<Flag*>(
      static_cast<void*>(flags_.get() + ((rank - this->rank()) * flag_stride_)));
}

void SharedMemory::arrive(std::uint64_t token) {
  Flag& mine = flag(rank());
  mine.tokens[++generation_ % 2] = token;
  mine.generation.store(generation_, std::memory_order_release);
  first_absent_ = 0;
}

bool SharedMemory::all_arrived() {
  while (first_absent_ < size() &&
         flag(first_absent_).generation.load(std::memory_order_acquire) >= generation_) {
    ++first_absent_;
  }
  return first_absent_ == size();
}

bool SharedMemory::tokens_match() const {
  const std::size_t parity = generation_ % 2;
  for (int rank = 1; rank < size(); ++rank) {
    if (flag(rank).tokens[parity] != flag(0).tokens[parity]) return false;
  }
  return true;
}

bool SharedMemory::passed() {
  if (!all_arrived()) return false;
  if (!tokens_match()) throw OutOfStep();
  return true;
}

}  // namespace lockstep::detail::inline transport
