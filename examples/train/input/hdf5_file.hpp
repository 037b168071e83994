#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "array.hpp"

namespace train {

/// Call this before any use of HDF5, and before any thread starts. Not every cluster's file system
/// has locks, and a notebook may have the data open. HDF5 has a property for the same purpose, but
/// does not apply it to the sources of a virtual dataset.
void disable_hdf5_locks();

/// Reads an array of any integer or floating-point type from an HDF5 or netCDF-4 file, if the file
/// has it. An array with missing elements is an error.
std::optional<Array> read_hdf5(const std::filesystem::path& path, const std::string& dataset,
                               Content content);

}  // namespace train
