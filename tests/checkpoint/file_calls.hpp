// Lets a test watch and fail the library's calls to the file system, with no hook in the library:
// the program that links file_calls.cpp defines those functions itself.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace lockstep::test {

struct FileCall {
  std::string name;  ///< pread, pwrite, fsync, flock, link, rename or unlink.
  std::string path;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  [[nodiscard]] bool on_temporary() const { return path.ends_with(".tmp"); }
  [[nodiscard]] bool on_checkpoint() const { return path.ends_with(".h5"); }
};

/// While it lives, `decide` sees each call on any thread before it is made, one at a time. It
/// returns an errno for the call to fail with, or 0.
class Intercept {
 public:
  explicit Intercept(std::function<int(const FileCall&)> decide);
  ~Intercept();
  Intercept(const Intercept&) = delete;
  Intercept& operator=(const Intercept&) = delete;
};

/// The same for `open` alone, which goes on while an `Intercept` holds up another call.
class InterceptOpen {
 public:
  explicit InterceptOpen(std::function<int(const std::string& path)> decide);
  ~InterceptOpen();
  InterceptOpen(const InterceptOpen&) = delete;
  InterceptOpen& operator=(const InterceptOpen&) = delete;
};

}  // namespace lockstep::test
