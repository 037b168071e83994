#include "checkpoint/format/plain_file.hpp"

#include <array>

#include "base/settings.hpp"
#include "checkpoint/format/damage.hpp"
#include "checkpoint/format/datasets.hpp"
#include "checkpoint/format/format.hpp"
#include "checkpoint/format/open_dataset.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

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
  Hid file;
  const ArrayInfo* open_array = nullptr;
  std::optional<OpenDataset> dataset;
};

PlainFile::PlainFile(std::string path) : path_(std::move(path)) {
  naming_file(path_, [&] {
    with_hdf5([&] {
      auto handles = std::make_unique<Handles>();
      handles->file = open_hdf5(path_);
      for (Dataset& dataset : list_datasets(handles->file, OtherFiles::follow)) {
        if (dataset.obstacle.empty()) {
          arrays_.push_back(std::move(dataset.array));
        } else {
          unreadable_.push_back({dataset.array.path, dataset.obstacle, dataset.broken_link});
        }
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
        handles_->open_array = nullptr;
        handles_->dataset.emplace(handles_->file, array.path);
        handles_->open_array = &array;
      }
      const Hid type = hdf5_type(array.type);
      const Hid space = handles_->dataset->space();
      for (std::int64_t done = 0; done < count;) {
        const Shape box = select_box(space, array.shape, first + done, count - done);
        handles_->dataset->read(type, hdf5_space(box), space,
                                advance(data, done * size_of(array.type)));
        done += element_count(box);
      }
    });
  });
}

}  // namespace lockstep::detail::inline checkpoint
