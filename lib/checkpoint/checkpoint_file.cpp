#include <lockstep/checkpoint_file.hpp>

#include <cmath>

#include "base/access.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/format/reader.hpp"

namespace lockstep {

using detail::Access;

CheckpointFile::CheckpointFile(const std::string& path) {
  detail::retry_while_pruned(path, [&] {
    const std::string newest = detail::file_or_newest(path);
    const detail::FileWatch watch(newest);
    try {
      detail::File file = detail::File::to_read(newest);
      detail::Metadata metadata = detail::read_metadata(file);
      state_ = std::make_shared<const detail::Reader>(std::move(file), std::move(metadata));
    } catch (const Error&) {
      if (newest == path || !watch.changed()) throw;
    }
    return state_ != nullptr;
  });
}

const std::string& CheckpointFile::path() const { return Access::state(*this)->path(); }
std::int64_t CheckpointFile::bytes() const { return Access::state(*this)->metadata().file_bytes; }
int CheckpointFile::format_version() const {
  return Access::state(*this)->metadata().format_version;
}
std::int64_t CheckpointFile::step() const { return Access::state(*this)->metadata().step; }
double CheckpointFile::score() const {
  return Access::state(*this)->metadata().labels.score.value_or(NAN);
}
int CheckpointFile::ranks() const { return Access::state(*this)->metadata().ranks; }
const std::string& CheckpointFile::library_version() const {
  return Access::state(*this)->metadata().library_version;
}
const std::string& CheckpointFile::created() const {
  return Access::state(*this)->metadata().created;
}
const std::vector<ArrayInfo>& CheckpointFile::arrays() const {
  return Access::state(*this)->arrays();
}

const ArrayInfo* CheckpointFile::find(const std::string& array_path) const {
  return Access::state(*this)->find(array_path);
}

void CheckpointFile::read(const std::string& array_path, void* data, std::int64_t first,
                          std::int64_t count) const {
  const ArrayInfo* array = find(array_path);
  detail::require(array != nullptr, "\"{}\" has no array {}", path(), array_path);
  const std::int64_t total = detail::element_count(array->shape);
  detail::require(first >= 0 && count >= 0 && count <= total - first,
                  "cannot read {} elements from element {} of {}, which has {}", count, first,
                  array_path, total);
  detail::require(data != nullptr || count == 0, "the memory to read {} into is a null pointer",
                  array_path);
  state_->read(*array, data, first, count);
}

void CheckpointFile::verify() const {
  std::vector<std::byte> buffer(16 * detail::checksum_block_bytes);
  for (const ArrayInfo& array : arrays()) {
    const std::int64_t total = detail::element_count(array.shape);
    const std::int64_t piece = std::ssize(buffer) / size_of(array.type);
    for (std::int64_t first = 0; first < total; first += piece) {
      state_->read(array, buffer.data(), first, std::min(piece, total - first));
    }
  }
}

}  // namespace lockstep
