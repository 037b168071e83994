#pragma once

#include "checkpoint/format/file.hpp"
#include "checkpoint/format/format.hpp"

namespace lockstep::detail::inline checkpoint {

/// Everything in a checkpoint except its arrays' data. With it, a rank needs no HDF5 to read those.
struct Metadata {
  int format_version = 0;
  std::int64_t step = 0;
  int ranks = 0;
  std::string library_version;
  std::string created;
  Labels labels = {};
  std::int64_t file_bytes = 0;

  std::vector<ArrayInfo> arrays;      ///< In order of their paths.
  std::vector<Placement> placements;  ///< One for each array.
  std::vector<std::uint64_t> checksums;
};

/// Reads and checks the metadata of a checkpoint.
Metadata read_metadata(const File& file);

/// Reads only the attributes of the file at `path`, which is much quicker. A file that is damaged
/// or is no checkpoint has no labels. Other failures throw.
Labels read_labels(const std::string& path);

/// Whether an HDF5 file presents itself as a checkpoint.
bool is_checkpoint(const File& file);

std::string pack(const Metadata& metadata);
Metadata unpack_metadata(std::string_view bytes);

}  // namespace lockstep::detail::inline checkpoint
