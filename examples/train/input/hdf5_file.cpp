#include "hdf5_file.hpp"

#include <hdf5.h>

#include <algorithm>
#include <array>

#include "lzf.hpp"

namespace train {
namespace {

/// Throws HDF5's innermost reason for a failure.
template <class Result>
Result checked(Result result, const std::string& name) {
  if (result >= 0) return result;
  std::string reason;
  const auto keep_first = [](unsigned depth, const H5E_error2_t* error, void* text) {
    if (depth == 0) *static_cast<std::string*>(text) = error->desc;
    return herr_t{0};
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_first, &reason);
  throw InputError("cannot read {}: {}", name, reason);
}

class Handle {
 public:
  Handle(hid_t id, const std::string& name) : id_(checked(id, name)) {}
  ~Handle() { H5Idec_ref(id_); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  [[nodiscard]] hid_t operator*() const { return id_; }

 private:
  hid_t id_;
};

/// HDF5 only answers for a path whose groups exist.
bool exists(hid_t file, const std::filesystem::path& path, const std::string& name) {
  return !path.has_relative_path() || (exists(file, path.parent_path(), name) &&
                                       checked(H5Lexists(file, path.c_str(), H5P_DEFAULT), name));
}

std::vector<std::int64_t> shape_of(hid_t space, const std::string& name) {
  std::array<hsize_t, H5S_MAX_RANK> extents{};
  const int rank = checked(H5Sget_simple_extent_dims(space, extents.data(), nullptr), name);
  return {extents.begin(), extents.begin() + rank};
}

void require_filters(hid_t layout, const Array& array) {
  for (int i = 0; i < H5Pget_nfilters(layout); ++i) {
    const H5Z_filter_t filter =
        H5Pget_filter2(layout, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    if (H5Zfilter_avail(filter) > 0) continue;
    if (filter == lzf_filter_id) {
      throw InputError(
          "{} is compressed with LZF, and this program was built without liblzf. Install "
          "liblzf-dev and build it again, or save with gzip.",
          array.name);
    }
    throw InputError(
        "{} needs HDF5's filter {}. Set HDF5_PLUGIN_PATH to its plug-in, or save with gzip.",
        array.name, filter);
  }
}

/// HDF5 would make up zeros for whatever the writer never got to.
bool is_all_written(hid_t dataset, hid_t space, hid_t layout, const Array& array) {
  if (H5Pget_layout(layout) == H5D_CONTIGUOUS) {
    return H5Pget_external_count(layout) > 0 || H5Dget_storage_size(dataset) > 0;
  }
  if (H5Pget_layout(layout) != H5D_CHUNKED) return true;
  std::array<hsize_t, H5S_MAX_RANK> chunk{};
  checked(H5Pget_chunk(layout, H5S_MAX_RANK, chunk.data()), array.name);
  hsize_t needed = 1;
  for (std::size_t i = 0; i < array.shape.size(); ++i) {
    if (chunk[i] == 0) return false;
    needed *= (array.shape[i] + chunk[i] - 1) / chunk[i];
  }
  hsize_t written = 0;
  checked(H5Dget_num_chunks(dataset, space, &written), array.name);
  return written >= needed;
}

void read_dataset(hid_t dataset, Array& array) {
  const Handle type(H5Dget_type(dataset), array.name);
  const Handle space(H5Dget_space(dataset), array.name);
  const Handle layout(H5Dget_create_plist(dataset), array.name);
  // h5py stores booleans as an enumeration.
  const H5T_class_t kind = H5Tget_class(*type);
  if (kind != H5T_INTEGER && kind != H5T_FLOAT && kind != H5T_ENUM) {
    throw InputError("{} holds neither integers nor floating-point numbers", array.name);
  }
  array.shape = shape_of(*space, array.name);
  if (std::ranges::count(array.shape, 0) > 0) return;
  array.eight_bit = kind == H5T_INTEGER && H5Tget_size(*type) == 1;
  const bool as_bytes = array.eight_bit && H5Tget_sign(*type) == H5T_SGN_NONE;
  const std::int64_t count = element_count(array, as_bytes ? 1 : sizeof(float));
  require_filters(*layout, array);
  if (!is_all_written(dataset, *space, *layout, array)) {
    throw InputError("{} claims the shape {}, but some or all of it was never written", array.name,
                     describe_shape(array));
  }

  const auto read = [&](auto& values, hid_t memory_type) {
    values.resize(count);
    checked(H5Dread(dataset, memory_type, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()),
            array.name);
  };
  if (as_bytes) {
    read(array.bytes, H5T_NATIVE_UINT8);
  } else {
    read(array.floats, H5T_NATIVE_FLOAT);
  }
}

}  // namespace

std::optional<Array> read_hdf5(const std::filesystem::path& path, const std::string& dataset) {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  register_lzf_filter();
  const std::string file_name = fmt::format("\"{}\"", path.string());
  if (checked(H5Fis_hdf5(path.c_str()), file_name) == 0) {
    throw InputError("{} is not an HDF5 file. For IDX files, name the folder that holds them.",
                     file_name);
  }
  // Not every cluster's file system has locks.
  const Handle access(H5Pcreate(H5P_FILE_ACCESS), file_name);
  checked(H5Pset_file_locking(*access, false, true), file_name);
  const Handle file(H5Fopen(path.c_str(), H5F_ACC_RDONLY, *access), file_name);

  Array array{.name = fmt::format("{} in {}", dataset, file_name)};
  if (!exists(*file, dataset, array.name)) return std::nullopt;
  read_dataset(*Handle(H5Dopen2(*file, dataset.c_str(), H5P_DEFAULT), array.name), array);
  return array;
}

}  // namespace train
