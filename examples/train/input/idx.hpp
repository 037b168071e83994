#pragma once

#include <filesystem>

#include "array.hpp"

namespace train {

/// Reads an IDX file, gzipped or not. Memory grows with what the file holds, not what it claims.
Array read_idx(const std::filesystem::path& path);

}  // namespace train
