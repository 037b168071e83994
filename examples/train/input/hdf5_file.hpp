#pragma once

#include <filesystem>
#include <optional>

#include "array.hpp"

namespace train {

/// Reads an array of any integer or floating-point type from an HDF5 file, if the file has it.
std::optional<Array> read_hdf5(const std::filesystem::path& path, const std::string& dataset);

}  // namespace train
