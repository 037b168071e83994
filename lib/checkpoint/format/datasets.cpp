#include "checkpoint/format/datasets.hpp"

#include <lockstep/tensor.hpp>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include "base/error.hpp"
#include "checkpoint/format/format.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// HDF5 visits groups by recursion, so deeper nesting could overflow the stack.
constexpr std::int64_t max_depth = 64;

struct Link {
  std::string path;
  H5L_type_t type;
  std::size_t target_bytes;
};

struct Visit {
  std::vector<Link> links;
  std::exception_ptr error;
};

herr_t visit_link(hid_t /*file*/, const char* name, const H5L_info_t* link, void* result) noexcept {
  auto& visit = *static_cast<Visit*>(result);
  try {
    std::string path = std::string("/") + name;
    if (std::ranges::count(path, '/') > max_depth) {
      fail(ErrorCode::corrupt, "its groups nest more than {} deep", max_depth);
    }
    visit.links.push_back(
        {std::move(path), link->type, link->type == H5L_TYPE_HARD ? 0 : link->u.val_size});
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

std::string describe_link(hid_t group, const Link& link) {
  std::string target(link.target_bytes, '\0');
  h5_check(H5Lget_val(group, &link.path[1], target.data(), target.size(), H5P_DEFAULT),
           "read a link");
  if (link.type == H5L_TYPE_SOFT) return fmt::format("a link to {}", target.c_str());
  const char* file = nullptr;
  const char* object = nullptr;
  h5_check(H5Lunpack_elink_val(target.data(), target.size(), nullptr, &file, &object),
           "read a link");
  return fmt::format("an external link to {} in \"{}\"", object, file);
}

/// For a type that no `DType` holds. h5py stores bool as an enumeration, and complex as a pair.
std::string describe_type(hid_t type) {
  switch (H5Tget_class(type)) {
    case H5T_ENUM:
      return H5Tget_member_index(type, "TRUE") >= 0 ? "bool" : "enumeration";
    case H5T_COMPOUND:
      return H5Tget_member_index(type, "r") == 0 && H5Tget_member_index(type, "i") == 1
                 ? "complex"
                 : "compound";
    case H5T_STRING:
      return "string";
    case H5T_ARRAY:
      return "array";
    case H5T_VLEN:
      return "variable-length sequence";
    case H5T_OPAQUE:
      return "opaque";
    case H5T_REFERENCE:
      return "reference";
    default:
      return fmt::format("of class {} and {} bytes", static_cast<int>(H5Tget_class(type)),
                         H5Tget_size(type));
  }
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

/// Sets the shape, or else the obstacle.
void read_shape(hid_t dataset, Dataset& result) {
  const Hid space(H5Dget_space(dataset), "read a shape");
  if (H5Sget_simple_extent_type(space) == H5S_NULL) result.obstacle = "has no shape and no data";
  result.array.shape = shape_of_space(space);
  try {
    element_count(result.array.shape);
  } catch (const Error& error) {
    result.obstacle = fmt::format("has an absurd size: {}", error.message());
  }
}

Dataset examine(hid_t dataset, std::string path, OtherFiles other_files) {
  Dataset result{.array = {.path = std::move(path)}};
  const Hid stored_type(H5Dget_type(dataset), "read a type");
  const std::optional<DType> type = nearest_type(stored_type);
  if (!type) {
    result.obstacle =
        fmt::format("has the type {}, which no tensor can take", describe_type(stored_type));
    return result;
  }

  // This check comes first, because HDF5 may open a virtual dataset's sources to find its shape.
  const Hid creation(H5Dget_create_plist(dataset), "read how a dataset is stored");
  const H5D_layout_t layout = H5Pget_layout(creation);
  const bool external = layout == H5D_VIRTUAL || H5Pget_external_count(creation) != 0;
  if (external && other_files == OtherFiles::refuse) {
    fail(ErrorCode::corrupt, "{} keeps its data in external files, and those are never opened",
         result.array.path);
  }
  read_shape(dataset, result);

  const bool tagged = type == u16 && read_text_attribute(dataset, type_attribute) == name_of(bf16);
  result.array.type = tagged ? bf16 : *type;
  result.raw = !external && layout == H5D_CONTIGUOUS && H5Tequal(stored_type, hdf5_type(*type)) > 0;
  if (result.raw) result.offset = static_cast<std::int64_t>(H5Dget_offset(dataset));
  return result;
}

struct Walk {
  OtherFiles other_files;
  Hid access = object_access();
  std::set<std::string> linked_groups = {};  ///< Each is listed once, so that a cycle ends.
  std::vector<Dataset> datasets = {};
};

std::string identify_group(hid_t group) {
  const std::string file =
      read_name([&](char* to, std::size_t size) { return H5Fget_name(group, to, size); });
  std::error_code ignored;
  return std::filesystem::canonical(file, ignored).string() + ":" +
         read_name([&](char* to, std::size_t size) { return H5Iget_name(group, to, size); });
}

void add_datasets(hid_t group, const std::string& prefix, Walk& walk) {
  const bool following = walk.other_files == OtherFiles::follow;
  const auto is_external = [](const Link& link) {
    return link.type != H5L_TYPE_HARD && link.type != H5L_TYPE_SOFT;
  };
  const std::vector<Link> links = list_links(group);
  if (const auto link = std::ranges::find_if(links, is_external);
      link != links.end() && !following) {
    fail(ErrorCode::corrupt, "{} is an external link, which no checkpoint has", link->path);
  }
  for (const Link& link : links) {
    const std::string path = prefix + link.path;
    const hid_t opened = H5Oopen(group, &link.path[1], walk.access);
    if (opened < 0 && link.type != H5L_TYPE_HARD) {
      if (!following) continue;
      walk.datasets.push_back(
          {.array = {.path = path},
           .obstacle = fmt::format("is {}, which cannot be opened", describe_link(group, link)),
           .broken_link = true});
      continue;
    }
    const Hid object(opened, "open " + path);
    if (H5Iget_type(object) == H5I_DATASET) {
      walk.datasets.push_back(examine(object, path, walk.other_files));
    } else if (is_external(link) && H5Iget_type(object) == H5I_GROUP &&
               std::ranges::count(path, '/') < max_depth &&
               walk.linked_groups.insert(identify_group(object)).second) {
      add_datasets(object, path, walk);
    }
  }
}

}  // namespace

std::vector<Dataset> list_datasets(hid_t file, OtherFiles other_files) {
  Walk walk{other_files};
  add_datasets(file, "", walk);
  std::vector<Dataset> datasets = std::move(walk.datasets);
  std::ranges::sort(datasets, {},
                    [](const Dataset& dataset) -> const auto& { return dataset.array.path; });
  return datasets;
}

}  // namespace lockstep::detail::inline checkpoint
