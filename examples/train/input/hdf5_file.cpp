#include "hdf5_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "hdf5_sources.hpp"
#include "lzf.hpp"
#include "netcdf.hpp"

namespace train {
namespace {

/// Sets the array's shape, and returns the number of its elements.
std::int64_t measure(hid_t dataset, Array& array, int element_bytes) {
  const Extents extents = extents_of(*Handle(H5Dget_space(dataset), array.name), array.name);
  array.shape = {extents.begin(), extents.end()};
  return std::ranges::count(extents, 0) > 0 ? 0 : element_count(array, element_bytes);
}

void read_dataset(hid_t dataset, Array& array, Content content) {
  const Handle type(H5Dget_type(dataset), array.name);
  const Handle layout(H5Dget_create_plist(dataset), array.name);
  // h5py stores booleans as an enumeration.
  const H5T_class_t kind = H5Tget_class(*type);
  if (kind != H5T_INTEGER && kind != H5T_FLOAT && kind != H5T_ENUM) {
    throw InputError("{} holds neither integers nor floating-point numbers", array.name);
  }
  array.eight_bit = kind == H5T_INTEGER && H5Tget_size(*type) == 1;
  const bool as_bytes = array.eight_bit && H5Tget_sign(*type) == H5T_SGN_NONE;
  const int element_bytes = as_bytes ? 1 : sizeof(float);
  // An absurd shape is refused before its chunks are looked for. A virtual dataset has none, and
  // may know its shape only once its sources are open.
  if (H5Pget_layout(*layout) != H5D_VIRTUAL) measure(dataset, array, element_bytes);
  const std::vector<Handle> sources = require_complete(dataset, array.name);
  const std::int64_t count = measure(dataset, array, element_bytes);
  if (count == 0) return;

  const auto read = [&](auto& values, hid_t memory_type) {
    values.resize(count);
    checked(H5Dread(dataset, memory_type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()),
            array.name);
  };
  const NetcdfVariable variable(dataset, array.name, content);
  if (as_bytes) {
    read(array.bytes, H5T_NATIVE_UINT8);
    variable.decode(array.bytes, array);
  } else if (variable.needs_doubles()) {
    std::vector<double> stored;
    read(stored, H5T_NATIVE_DOUBLE);
    variable.decode(stored, array);
  } else {
    read(array.floats, H5T_NATIVE_FLOAT);
    variable.decode(array.floats, array);
  }
}

}  // namespace

void disable_hdf5_locks() { setenv("HDF5_USE_FILE_LOCKING", "FALSE", 1); }

std::optional<Array> read_hdf5(const std::filesystem::path& path, const std::string& dataset,
                               Content content) {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  register_lzf_filter();
  const std::string file_name = fmt::format("\"{}\"", path.string());
  if (checked(H5Fis_hdf5(path.c_str()), file_name) == 0) {
    throw InputError(
        "{} is not an HDF5 or netCDF-4 file. For IDX files, name the folder that holds them.",
        file_name);
  }
  const Handle file = open_file(path, file_name);
  Array array{.name = fmt::format("{} in {}", dataset, file_name)};
  std::optional<Handle> opened = open_dataset(*file, dataset, array.name);
  if (!opened) return std::nullopt;
  find_raw_files(*opened, array.name);
  read_dataset(**opened, array, content);
  return array;
}

}  // namespace train
