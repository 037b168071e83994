#include "checkpoint/format/open_dataset.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "base/shape.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view inspecting = "read how a dataset is stored";
constexpr int max_source_depth = 8;

#if H5_VERS_MAJOR >= 2
using ExternalOffset = HDoff_t;
#else
using ExternalOffset = off_t;
#endif

fs::path file_of(hid_t object) {
  return read_name([&](char* to, std::size_t size) { return H5Fget_name(object, to, size); });
}

/// The folders in one of HDF5's variables, where ${ORIGIN} is that of the file that refers to them.
std::vector<fs::path> folders_in(const char* variable, const fs::path& origin) {
  constexpr std::string_view marker = "${ORIGIN}";
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): as HDF5 does
  std::istringstream list(value != nullptr ? value : "");
  std::vector<fs::path> folders;
  for (std::string folder; std::getline(list, folder, ':');) {
    if (folder.starts_with(marker)) folder.replace(0, marker.size(), origin.string() + "/");
    folders.emplace_back(folder);
  }
  return folders;
}

/// Looks for a virtual dataset's source file in the places that HDF5 would try, in the same order.
fs::path find_source_file(fs::path name, const fs::path& referrer) {
  std::error_code ignored;
  if (name.is_absolute() && fs::exists(name, ignored)) return name;
  if (name.is_absolute()) name = name.filename();
  const fs::path origin = fs::absolute(referrer, ignored).parent_path();
  std::vector<fs::path> folders = folders_in("HDF5_VDS_PREFIX", origin);
  folders.insert(folders.end(), {origin, ".", fs::canonical(referrer, ignored).parent_path()});
  for (const fs::path& folder : folders) {
    if (fs::exists(folder / name, ignored)) return folder / name;
  }
  fail(ErrorCode::io, "there is no such file");
}

/// A mapping writes a literal "%" twice.
std::string unescape_percent(std::string name) {
  for (std::size_t at = 0; (at = name.find("%%", at)) != std::string::npos; ++at) name.erase(at, 1);
  return name;
}

void require_all_chunks(hid_t dataset, hid_t creation, hid_t space, const std::string& name) {
  std::array<hsize_t, H5S_MAX_RANK> chunk{};
  h5_check(H5Pget_chunk(creation, chunk.size(), chunk.data()), inspecting);
  hsize_t needed = 1;
  for (std::size_t axis = 0; const std::int64_t extent : shape_of_space(space)) {
    needed *= divide_up(extent, std::max<std::int64_t>(chunk.at(axis++), 1));
  }
  hsize_t stored = 0;
  h5_check(H5Dget_num_chunks(dataset, space, &stored), inspecting);
  if (stored >= needed) return;
  fail(ErrorCode::io, "{} of the {} chunks of {} were never written", needed - stored, needed,
       name);
}

void require_external_bytes(hid_t dataset, hid_t creation, hid_t space, const std::string& name) {
  const Hid type(H5Dget_type(dataset), inspecting);
  hsize_t left = H5Sget_simple_extent_npoints(space) * H5Tget_size(type);
  const auto prefix =
      folders_in("HDF5_EXTFILE_PREFIX", fs::absolute(file_of(dataset)).parent_path());
  for (int i = 0; i < H5Pget_external_count(creation) && left > 0; ++i) {
    std::array<char, 4096> given{};
    ExternalOffset offset = 0;
    hsize_t bytes = 0;
    h5_check(H5Pget_external(creation, i, given.size() - 1, given.data(), &offset, &bytes),
             inspecting);
    bytes = std::min(bytes, left);
    left -= bytes;
    const fs::path path = (prefix.empty() ? fs::path() : prefix[0]) / given.data();
    std::error_code error;
    const std::uintmax_t size = fs::file_size(path, error);
    if (!error && size >= offset + bytes) continue;
    fail(ErrorCode::io, "{} needs {} bytes of the external file \"{}\": {}", name, offset + bytes,
         fs::absolute(path).string(),
         error ? error.message() : fmt::format("it has only {}", size));
  }
}

/// Whether a selection lies within `space`. A mapping does not store the shape of its source.
bool lies_within(hid_t selection, hid_t space) {
  if (H5Sget_select_type(selection) != H5S_SEL_HYPERSLABS) return true;
  std::array<hsize_t, H5S_MAX_RANK> first{};
  std::array<hsize_t, H5S_MAX_RANK> last{};
  h5_check(H5Sget_select_bounds(selection, first.data(), last.data()), inspecting);
  const Shape shape = shape_of_space(space);
  return H5Sget_simple_extent_ndims(selection) == std::ssize(shape) &&
         std::equal(shape.begin(), shape.end(), last.begin(),
                    [](hsize_t extent, hsize_t index) { return index < extent; });
}

/// Runs `action` on a source. A bad source is no damage to the file that refers to it.
void naming_source(const std::string& path, const std::string& source,
                   const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    fail(error.code() == ErrorCode::corrupt ? ErrorCode::io : error.code(),
         "{} is virtual, and its source {} cannot be read: {}", path, source, error.message());
  }
}

}  // namespace

OpenDataset::OpenDataset(hid_t file, std::string path, int depth) : path_(std::move(path)) {
  // Successive reads cut across the same chunks, which should be decompressed once.
  const Hid access = object_access();
  if (depth == 0)
    h5_check(H5Pset_chunk_cache(access, 100'003, 256 * mib, 1.0), "size the chunk cache");
  dataset_ = Hid(H5Dopen2(file, path_.c_str(), access), "open " + path_);

  const Hid creation(H5Dget_create_plist(dataset_), inspecting);
  check_filters(creation);
  const H5D_layout_t layout = H5Pget_layout(creation);
  if (layout == H5D_VIRTUAL) {
    if (depth == max_source_depth)
      fail(ErrorCode::io, "virtual datasets refer to each other without end");
    std::size_t count = 0;
    h5_check(H5Pget_virtual_count(creation, &count), inspecting);
    for (std::size_t i = 0; i < count; ++i) add_mapping(creation, i, depth);
    require_no_holes();
  } else if (layout == H5D_CHUNKED) {
    require_all_chunks(dataset_, creation, space(), path_);
  } else if (H5Pget_external_count(creation) > 0) {
    require_external_bytes(dataset_, creation, space(), path_);
  } else if (H5Dget_storage_size(dataset_) == 0 && H5Sget_simple_extent_npoints(space()) > 0) {
    fail(ErrorCode::io, "{} was created, but never written", path_);
  }
}

// HDF5 would open a virtual dataset's sources with locks, and skip those that it cannot lock. So
// each source's part is read from it directly.
void OpenDataset::read(hid_t type, hid_t in_memory, hid_t in_file, void* data) const {
  if (mappings_.empty()) {
    h5_check(H5Dread(dataset_, type, in_memory, in_file, H5P_DEFAULT, data), "read " + path_);
  }
  for (const Mapping& mapping : mappings_) {
    naming_source(path_, mapping.name, [&] {
      if (H5Sget_simple_extent_ndims(in_file) == 0)
        return mapping.source->read(type, in_memory, mapping.taken, data);
      const Hid to(H5Sselect_project_intersection(in_file, in_memory, mapping.filled), inspecting);
      if (H5Sget_select_npoints(to) == 0) return;
      const Hid from(H5Sselect_project_intersection(mapping.filled, mapping.taken, in_file),
                     inspecting);
      mapping.source->read(type, to, from, data);
    });
  }
}

void OpenDataset::check_filters(hid_t creation) {
  for (int i = 0, count = h5_check(H5Pget_nfilters(creation), inspecting); i < count; ++i) {
    const H5Z_filter_t filter =
        H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    if (filter == lzf_filter_id && !lzf_) lzf_.emplace();
    if (H5Zfilter_avail(h5_check(filter, inspecting)) > 0) continue;
    if (filter == lzf_filter_id) {
      fail(ErrorCode::unsupported,
           "{} is compressed with LZF, and Lockstep was built without liblzf. Install liblzf-dev "
           "and build it again, or write the file with gzip.",
           path_);
    }
    fail(ErrorCode::unsupported,
         "{} is compressed with filter {}, which this HDF5 lacks. Point HDF5_PLUGIN_PATH at its "
         "plug-in, or write the file with gzip.",
         path_, filter);
  }
}

void OpenDataset::add_mapping(hid_t creation, std::size_t index, int depth) {
  const std::string file = unescape_percent(read_name([&](char* to, std::size_t size) {
    return H5Pget_virtual_filename(creation, index, to, size);
  }));
  const std::string path = unescape_percent(read_name([&](char* to, std::size_t size) {
    return H5Pget_virtual_dsetname(creation, index, to, size);
  }));
  Mapping mapping{.filled = {H5Pget_virtual_vspace(creation, index), inspecting},
                  .name = fmt::format("{} in \"{}\"", path, file)};
  if (H5Sget_select_type(mapping.filled) == H5S_SEL_NONE) return;
  naming_source(path_, mapping.name, [&] {
    const hssize_t count = H5Sget_select_npoints(mapping.filled);
    if (count < 0) fail(ErrorCode::unsupported, "the mapping is unlimited");
    const Hid source_file = file == "." ? Hid(H5Iget_file_id(dataset_), inspecting)
                                        : open_hdf5(find_source_file(file, file_of(dataset_)));
    mapping.source = std::make_unique<OpenDataset>(source_file, path, depth + 1);
    mapping.taken = Hid(H5Pget_virtual_srcspace(creation, index), inspecting);
    const Hid whole = mapping.source->space();
    if (!lies_within(mapping.taken, whole))
      fail(ErrorCode::io, "it is smaller than the part that is mapped");
    h5_check(H5Sextent_copy(mapping.taken, whole), inspecting);
    if (const hssize_t found = H5Sget_select_npoints(mapping.taken); found != count) {
      fail(ErrorCode::io, "it has {} elements, and {} are mapped", found, count);
    }
  });
  mappings_.push_back(std::move(mapping));
}

void OpenDataset::require_no_holes() const {
  Hid mapped;
  for (const Mapping& mapping : mappings_) {
    if (H5Sget_select_type(mapping.filled) == H5S_SEL_ALL) return;
    if (mapped >= 0) {
      h5_check(H5Smodify_select(mapped, H5S_SELECT_OR, mapping.filled), inspecting);
    } else {
      mapped = Hid(H5Scopy(mapping.filled), inspecting);
    }
  }
  const hssize_t total = H5Sget_simple_extent_npoints(space());
  const hssize_t holes = total - (mapped >= 0 ? H5Sget_select_npoints(mapped) : 0);
  if (holes <= 0) return;
  fail(ErrorCode::io, "{} is virtual, and {} of its {} elements have no source", path_, holes,
       total);
}

}  // namespace lockstep::detail::inline checkpoint
