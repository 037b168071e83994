#pragma once

#include <lockstep/error.hpp>

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep::detail::inline checkpoint {

/// A failed system call, for the few callers that treat some error numbers apart.
struct IoError : Error {
  IoError(int error_number, const std::string& text)
      : Error(ErrorCode::io, text), number(error_number) {}
  int number;
};

/// Throws an `IoError` for the error number `code`: cannot ACTION "PATH", why, and what to do.
[[noreturn]] void fail_io(int code, std::string_view action, const std::string& path);

/// Throws if `ulimit -f` forbids a file of this size, since writing it would raise SIGXFSZ.
void require_within_size_limit(std::int64_t bytes, const std::string& path);

/// An open file descriptor, whose calls either do all that was asked or throw.
/// Any number of threads may read and write at once.
class File {
 public:
  File() = default;
  /// `flags` are those of open(2).
  File(std::string path, int flags);
  /// Takes ownership of `descriptor`.
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  /// Refuses anything but a regular file, and does not wait for the writer of a pipe.
  static File to_read(const std::string& path);

  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const;

  void read(void* data, std::int64_t bytes, std::int64_t offset) const;
  void write(const void* data, std::int64_t bytes, std::int64_t offset) const;
  void resize(std::int64_t bytes) const;
  /// Sends a written range on its way to the disk, so that `sync` later finds little left to do.
  void start_writeback(std::int64_t bytes, std::int64_t offset) const;
  /// Syncs and closes: a network file system may report a failed write at either point.
  void finish();

 private:
  int descriptor_ = -1;
  std::string path_;
};

}  // namespace lockstep::detail::inline checkpoint
