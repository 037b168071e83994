#include "checkpoint/format/plain_file.hpp"

#include <array>

#include "base/settings.hpp"
#include "checkpoint/format/damage.hpp"
#include "checkpoint/format/datasets.hpp"
#include "checkpoint/format/format.hpp"
#include "checkpoint/format/lzf.hpp"

namespace lockstep::detail {
namespace {

void require_filters(hid_t dataset, const std::string& path) {
  constexpr std::string_view action = "read how a dataset is compressed";
  const Hid creation(H5Dget_create_plist(dataset), action);
  for (int i = 0, count = h5_check(H5Pget_nfilters(creation), action); i < count; ++i) {
    const H5Z_filter_t filter =
        H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    if (H5Zfilter_avail(h5_check(filter, action)) > 0) continue;
    if (filter == lzf_filter_id) {
      fail(ErrorCode::unsupported,
           "{} is compressed with LZF, and Lockstep was built without liblzf. Install liblzf-dev "
           "and build it again, or write the file with gzip.",
           path);
    }
    fail(ErrorCode::unsupported,
         "{} is compressed with filter {}, which this HDF5 lacks. Point HDF5_PLUGIN_PATH at its "
         "plug-in, or write the file with gzip.",
         path, filter);
  }
}

Hid open_dataset(hid_t file, const std::string& path) {
  // Successive reads cut across the same chunks, which should be decompressed once.
  const Hid access(H5Pcreate(H5P_DATASET_ACCESS), "make properties");
  h5_check(H5Pset_chunk_cache(access, 100'003, 256 * mib, 1.0), "size the chunk cache");
  Hid dataset(H5Dopen2(file, path.c_str(), access), "open " + path);
  require_filters(dataset, path);
  return dataset;
}

/// Selects the largest box that starts at element `first` and holds at most the `count` elements
/// from there. Returns its extents.
Shape select_box(hid_t space, const Shape& shape, std::int64_t first, std::int64_t count) {
  if (shape.empty()) return {};
  std::vector<hsize_t> start(shape.size());
  Shape box(shape.size(), 1);
  bool growing = true;
  for (auto axis = std::ssize(shape) - 1; axis >= 0; --axis) {
    const std::int64_t index = first % shape[axis];
    start[axis] = index;
    first /= shape[axis];
    if (!growing) continue;
    box[axis] = std::min(count, shape[axis] - index);
    count /= shape[axis];
    growing = box[axis] == shape[axis];
  }
  const std::vector<hsize_t> extents(box.begin(), box.end());
  h5_check(
      H5Sselect_hyperslab(space, H5S_SELECT_SET, start.data(), nullptr, extents.data(), nullptr),
      "select elements");
  return box;
}

}  // namespace

struct PlainFile::Handles {
  LzfFilter lzf;
  Hid file;
  const ArrayInfo* open_array = nullptr;
  Hid dataset;
};

PlainFile::PlainFile(std::string path) : path_(std::move(path)) {
  naming_file(path_, [&] {
    with_hdf5([&] {
      auto handles = std::make_unique<Handles>();
      handles->file = open_hdf5(path_);
      for (Dataset& dataset : list_datasets(handles->file)) {
        if (dataset.numeric) arrays_.push_back(std::move(dataset.array));
      }
      handles_ = std::move(handles);
    });
  });
}

PlainFile::~PlainFile() {
  warn_on_error([&] { with_hdf5([&] { handles_.reset(); }); });
}

void PlainFile::read(const ArrayInfo& array, void* data, std::int64_t first,
                     std::int64_t count) const {
  naming_file(path_, [&] {
    with_hdf5([&] {
      if (handles_->open_array != &array) {
        handles_->dataset = open_dataset(handles_->file, array.path);
        handles_->open_array = &array;
      }
      const Hid type = hdf5_type(array.type);
      const Hid space(H5Dget_space(handles_->dataset), "read a shape");
      for (std::int64_t done = 0; done < count;) {
        const Shape box = select_box(space, array.shape, first + done, count - done);
        h5_check(H5Dread(handles_->dataset, type, hdf5_space(box), space, H5P_DEFAULT,
                         advance(data, done * size_of(array.type))),
                 "read " + array.path);
        done += element_count(box);
      }
    });
  });
}

}  // namespace lockstep::detail
