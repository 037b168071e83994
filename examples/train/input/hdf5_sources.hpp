// Where a dataset's elements come from. HDF5 reads fill values, and reports no error, in place of
// whatever was never written or lies in a file that it cannot open.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "hdf5_handle.hpp"

namespace train {

/// Opens a file with the default properties, as HDF5 opens a source, so both fail or neither does.
Handle open_file(const std::filesystem::path& path, const std::string& name);

/// Opens the dataset at `path`, or returns nothing if the file has no such name. A link that leads
/// nowhere is an error.
std::optional<Handle> open_dataset(hid_t file, const std::filesystem::path& path,
                                   const std::string& name);

/// HDF5 looks for the raw files of external storage in the working folder. If they lie beside the
/// dataset's own file instead, this opens the dataset again so that it finds them there.
void find_raw_files(Handle& dataset, const std::string& name);

/// Throws unless every element of the dataset was written and can be read, in its own file or in
/// others. Keep the result until the dataset has been read: it holds the sources of a virtual
/// dataset open, and HDF5 then reads from the very files that were checked.
[[nodiscard]] std::vector<Handle> require_complete(hid_t dataset, const std::string& name);

}  // namespace train
