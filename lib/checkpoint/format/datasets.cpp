#include "checkpoint/format/datasets.hpp"

#include <lockstep/tensor.hpp>

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "checkpoint/format/format.hpp"

namespace lockstep::detail {
namespace {

/// HDF5 visits groups by recursion, so deeper nesting could overflow the stack.
constexpr std::int64_t max_depth = 64;

struct Link {
  std::string path;
  bool soft = false;
};

struct Visit {
  std::vector<Link> links;
  std::exception_ptr error;
};

herr_t visit_link(hid_t /*file*/, const char* name, const H5L_info_t* link, void* result) noexcept {
  auto& visit = *static_cast<Visit*>(result);
  try {
    std::string path = std::string("/") + name;
    if (link->type != H5L_TYPE_HARD && link->type != H5L_TYPE_SOFT) {
      fail(ErrorCode::corrupt, "{} is an external link, and those are never followed", path);
    }
    if (std::ranges::count(path, '/') > max_depth) {
      fail(ErrorCode::corrupt, "its groups nest more than {} deep", max_depth);
    }
    visit.links.push_back({std::move(path), link->type == H5L_TYPE_SOFT});
    return H5_ITER_CONT;
  } catch (...) {
    visit.error = std::current_exception();
    return H5_ITER_STOP;
  }
}

/// Opens nothing by name, so that no soft link is followed until all external ones are ruled out.
std::vector<Link> list_links(hid_t file) {
  Visit visit;
  h5_check(H5Lvisit(file, H5_INDEX_NAME, H5_ITER_NATIVE, visit_link, &visit), "list its contents");
  if (visit.error) std::rethrow_exception(visit.error);
  return std::move(visit.links);
}

std::optional<DType> nearest_type(hid_t type) {
  const std::size_t bytes = H5Tget_size(type);
  if (H5Tget_class(type) == H5T_FLOAT && bytes <= 16) {
    if (bytes == 2 && H5Tget_ebias(type) == 15) return f16;
    return bytes <= 4 ? f32 : f64;
  }
  if (H5Tget_class(type) != H5T_INTEGER) return {};
  const bool is_signed = H5Tget_sign(type) == H5T_SGN_2;
  for (const DType candidate : is_signed ? std::array{i8, i16, i32, i64}  //
                                         : std::array{u8, u16, u32, u64}) {
    if (static_cast<std::size_t>(size_of(candidate)) >= bytes) return candidate;
  }
  return {};
}

std::optional<Shape> shape_of(hid_t dataset, const std::string& path) {
  const Hid space(H5Dget_space(dataset), "read a shape");
  if (H5Sget_simple_extent_type(space) == H5S_NULL) return {};
  std::array<hsize_t, H5S_MAX_RANK> extents{};
  const int dimensions =
      h5_check(H5Sget_simple_extent_dims(space, extents.data(), nullptr), "read a shape");
  Shape shape(extents.begin(), extents.begin() + dimensions);
  try {
    element_count(shape);
  } catch (const Error& error) {
    fail(ErrorCode::corrupt, "{} has an absurd size: {}", path, error.message());
  }
  return shape;
}

Dataset examine(hid_t dataset, std::string path) {
  Dataset result{.array = {.path = std::move(path)}};
  const Hid stored_type(H5Dget_type(dataset), "read a type");
  const std::optional<DType> type = nearest_type(stored_type);
  if (!type) return result;

  // This check comes first, because HDF5 may open a virtual dataset's sources to find its shape.
  const Hid creation(H5Dget_create_plist(dataset), "read how a dataset is stored");
  const H5D_layout_t layout = H5Pget_layout(creation);
  if (layout == H5D_VIRTUAL || H5Pget_external_count(creation) != 0) {
    fail(ErrorCode::corrupt, "{} keeps its data in external files, and those are never opened",
         result.array.path);
  }
  std::optional<Shape> shape = shape_of(dataset, result.array.path);
  if (!shape) return result;

  const bool tagged = type == u16 && read_text_attribute(dataset, type_attribute) == name_of(bf16);
  result.array.type = tagged ? bf16 : *type;
  result.array.shape = std::move(*shape);
  result.numeric = true;
  result.raw = layout == H5D_CONTIGUOUS && H5Tequal(stored_type, hdf5_type(*type)) > 0;
  if (result.raw) result.offset = static_cast<std::int64_t>(H5Dget_offset(dataset));
  return result;
}

}  // namespace

std::vector<Dataset> list_datasets(hid_t file) {
  std::vector<Dataset> datasets;
  for (Link& link : list_links(file)) {
    const hid_t opened = H5Oopen(file, link.path.c_str(), H5P_DEFAULT);
    if (opened < 0 && link.soft) continue;  // It leads nowhere.
    const Hid object(opened, "open " + link.path);
    if (H5Iget_type(object) == H5I_DATASET) {
      datasets.push_back(examine(object, std::move(link.path)));
    }
  }
  std::ranges::sort(datasets, {},
                    [](const Dataset& dataset) -> const auto& { return dataset.array.path; });
  return datasets;
}

}  // namespace lockstep::detail
