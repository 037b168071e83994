#pragma once

#include "checkpoint/file.hpp"
#include "checkpoint/format.hpp"

namespace lockstep::detail {

/// All of a checkpoint but its data. With it, a rank reads the file without HDF5.
struct Catalog {
  int format_version = 0;
  std::int64_t step = 0;
  int ranks = 0;
  std::string library_version;
  std::string created;
  std::int64_t file_bytes = 0;

  std::vector<ArrayInfo> arrays;      ///< In order of their paths.
  std::vector<Placement> placements;  ///< One for each array.
  std::vector<std::uint64_t> checksums;
};

/// Reads and checks the metadata of a checkpoint.
Catalog read_catalog(const File& file);

/// Whether an HDF5 file presents itself as a checkpoint.
bool is_checkpoint(const File& file);

std::string pack(const Catalog& catalog);
Catalog unpack_catalog(std::string_view bytes);

}  // namespace lockstep::detail
