#include "checkpoint/file_calls.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <filesystem>
#include <mutex>

namespace lockstep::test {
namespace {

std::atomic<bool> intercepting = false;
std::mutex decision_mutex;
std::function<int(const FileCall&)> decision;

std::atomic<bool> intercepting_open = false;
std::mutex open_mutex;
std::function<int(const std::string&)> open_decision;

bool refuses_open(const char* path) {
  if (!intercepting_open) return false;
  const std::scoped_lock lock(open_mutex);
  const int code = open_decision ? open_decision(path) : 0;
  if (code != 0) errno = code;
  return code != 0;
}

std::string path_of(const char* path) { return path; }
std::string path_of(int descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
}

/// Whether the call is to fail, in which case errno is set.
template <class Target>
bool refuses(const char* name, Target target, off_t offset = 0, std::size_t bytes = 0) {
  if (!intercepting) return false;
  const FileCall call{name, path_of(target), offset, static_cast<std::int64_t>(bytes)};
  const std::scoped_lock lock(decision_mutex);
  const int code = decision ? decision(call) : 0;
  if (code != 0) errno = code;
  return code != 0;
}

template <class Function>
Function* next_definition(Function* /*own*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

Intercept::Intercept(std::function<int(const FileCall&)> decide) {
  const std::scoped_lock lock(decision_mutex);
  decision = std::move(decide);
  intercepting = true;
}

Intercept::~Intercept() {
  const std::scoped_lock lock(decision_mutex);
  intercepting = false;
  decision = {};
}

InterceptOpen::InterceptOpen(std::function<int(const std::string&)> decide) {
  const std::scoped_lock lock(open_mutex);
  open_decision = std::move(decide);
  intercepting_open = true;
}

InterceptOpen::~InterceptOpen() {
  const std::scoped_lock lock(open_mutex);
  intercepting_open = false;
  open_decision = {};
}

}  // namespace lockstep::test

using lockstep::test::next_definition;
using lockstep::test::refuses;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved
extern "C" {

int open(const char* path, int flags, ...) {
  static const auto real = next_definition(open, "open");
  va_list rest;
  va_start(rest, flags);
  const bool has_mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return lockstep::test::refuses_open(path) ? -1 : real(path, flags, mode);
}

ssize_t pread(int file, void* data, size_t bytes, off_t offset) {
  static const auto real = next_definition(pread, "pread");
  return refuses("pread", file, offset, bytes) ? -1 : real(file, data, bytes, offset);
}

// HDF5 is built to call this one.
ssize_t pread64(int file, void* data, size_t bytes, off64_t offset) {
  return pread(file, data, bytes, offset);
}

ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  static const auto real = next_definition(pwrite, "pwrite");
  return refuses("pwrite", file, offset, bytes) ? -1 : real(file, data, bytes, offset);
}

int fsync(int file) {
  static const auto real = next_definition(fsync, "fsync");
  return refuses("fsync", file) ? -1 : real(file);
}

int flock(int file, int operation) noexcept {
  static const auto real = next_definition(flock, "flock");
  return refuses("flock", file) ? -1 : real(file, operation);
}

int link(const char* from, const char* to) noexcept {
  static const auto real = next_definition(link, "link");
  return refuses("link", from) ? -1 : real(from, to);
}

int rename(const char* from, const char* to) noexcept {
  static const auto real = next_definition(rename, "rename");
  return refuses("rename", from) ? -1 : real(from, to);
}

int unlink(const char* path) noexcept {
  static const auto real = next_definition(unlink, "unlink");
  return refuses("unlink", path) ? -1 : real(path);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
