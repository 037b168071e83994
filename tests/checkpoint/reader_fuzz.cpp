// Reads any bytes as a checkpoint, and as a plain file to take parameters from.
#include <unistd.h>

#include <lockstep/error.hpp>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "checkpoint/format.hpp"
#include "checkpoint/plain_file.hpp"

namespace {

/// HDF5 wants a file with a name.
struct Input {
  std::string path =
      std::filesystem::temp_directory_path() / ("reader-fuzz-" + std::to_string(getpid()));
  ~Input() { unlink(path.c_str()); }
};

void read_as_checkpoint(const std::string& path) {
  const lockstep::CheckpointFile file(path);
  std::int64_t bytes = 0;
  for (const lockstep::ArrayInfo& array : file.arrays()) {
    bytes += lockstep::detail::byte_count(array);
    if (file.find(array.path) != &array || bytes > file.bytes()) std::abort();
  }
  file.verify();
}

void read_as_plain_file(const std::string& path) {
  const lockstep::detail::PlainFile file(path);
  for (const lockstep::ArrayInfo& array : file.arrays()) {
    const std::int64_t total = lockstep::detail::element_count(array.shape);
    const std::int64_t count = std::min<std::int64_t>(total - (total / 3), 1000);
    std::vector<std::byte> data(count * size_of(array.type));
    file.read(array, data.data(), total / 3, count);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const Input input;
  std::ofstream(input.path, std::ios::binary)
      .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  for (const auto read : {read_as_checkpoint, read_as_plain_file}) {
    try {
      read(input.path);
    } catch (const lockstep::Error& error) {
      if (error.code() == lockstep::ErrorCode::internal) std::abort();
    }
  }
  return 0;
}
