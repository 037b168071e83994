#include "hdf5_sources.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

#include "lzf.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

/// Virtual datasets that are nested more deeply than this are taken to form a loop.
constexpr int deepest_nesting = 16;

/// The result of one of HDF5's functions that fill a buffer with a string, and return its length.
template <class Getter, class... Arguments>
std::string text_from(Getter getter, Arguments... arguments) {
  std::string text(std::max<ssize_t>(getter(arguments..., nullptr, 0), 0), '\0');
  getter(arguments..., text.data(), text.size() + 1);
  return text;
}

fs::path file_of(hid_t object) { return fs::absolute(text_from(H5Fget_name, object)); }

/// Such as `/x in "part.h5"`, for the link `link` in `group`. Empty for a hard link.
std::string target_of(hid_t group, const char* link, const std::string& name) {
  H5L_info_t info{};
  checked(H5Lget_info(group, link, &info, H5P_DEFAULT), name);
  if (info.type != H5L_TYPE_SOFT && info.type != H5L_TYPE_EXTERNAL) return {};
  std::string value(info.u.val_size, '\0');
  checked(H5Lget_val(group, link, value.data(), value.size(), H5P_DEFAULT), name);
  if (info.type == H5L_TYPE_SOFT) return value.substr(0, value.find('\0'));
  const char* file = nullptr;
  const char* object = nullptr;
  checked(H5Lunpack_elink_val(value.data(), value.size(), nullptr, &file, &object), name);
  return fmt::format("{} in \"{}\"", object, file);
}

void require_filters(hid_t layout, const std::string& name) {
  for (int i = 0; i < H5Pget_nfilters(layout); ++i) {
    const H5Z_filter_t filter =
        H5Pget_filter2(layout, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    if (H5Zfilter_avail(filter) > 0) continue;
    if (filter == lzf_filter_id) {
      throw InputError(
          "{} is compressed with LZF, and this program was built without liblzf. Install "
          "liblzf-dev and build it again, or save with gzip.",
          name);
    }
    throw InputError(
        "{} needs HDF5's filter {}. Set HDF5_PLUGIN_PATH to its plug-in, or save with gzip.", name,
        filter);
  }
}

/// One of the raw files that hold a dataset with external storage.
struct RawFile {
  fs::path path;
  off_t offset = 0;
  hsize_t bytes = 0;
};

std::vector<RawFile> raw_files_of(hid_t dataset, const std::string& name) {
  const Handle layout(H5Dget_create_plist(dataset), name);
  const Handle access(H5Dget_access_plist(dataset), name);
  const fs::path prefix = text_from(H5Pget_efile_prefix, *access);
  std::vector<RawFile> files(checked(H5Pget_external_count(*layout), name));
  for (unsigned i = 0; RawFile & file : files) {
    std::array<char, 4096> path{};
    checked(H5Pget_external(*layout, i++, path.size() - 1, path.data(), &file.offset, &file.bytes),
            name);
    file.path = prefix / path.data();
  }
  return files;
}

/// HDF5 pads a raw file that is too short with zeros.
void require_raw_files(hid_t dataset, hid_t region, const std::string& name) {
  const Extents shape = extents_of(region, name);
  Extents first(shape.size());
  Extents last(shape.size());
  checked(H5Sget_select_bounds(region, first.data(), last.data()), name);
  hsize_t last_index = 0;
  for (std::size_t i = 0; i < shape.size(); ++i) last_index = (last_index * shape[i]) + last[i];
  hsize_t wanted = (last_index + 1) * H5Tget_size(*Handle(H5Dget_type(dataset), name));

  for (const RawFile& file : raw_files_of(dataset, name)) {
    const hsize_t part = std::min(wanted, file.bytes);
    if (part == 0) continue;
    wanted -= part;
    std::error_code error;
    const std::uintmax_t bytes = fs::file_size(file.path, error);
    if (error || !std::ifstream(file.path)) {
      throw InputError("{} is stored in \"{}\", which cannot be opened: {}", name,
                       file.path.string(), error ? error.message() : std::strerror(errno));
    }
    if (bytes < file.offset + part) {
      throw InputError("{} is stored in \"{}\", which has {} bytes and should have {}", name,
                       file.path.string(), bytes, file.offset + part);
    }
  }
}

/// Whether every chunk that holds a part of `region` is in the file.
bool has_chunks(hid_t dataset, hid_t layout, hid_t region, const std::string& name) {
  const std::size_t rank = extents_of(region, name).size();
  Extents chunk(rank);
  Extents first(rank);
  Extents last(rank);
  checked(H5Pget_chunk(layout, static_cast<int>(rank), chunk.data()), name);
  checked(H5Sget_select_bounds(region, first.data(), last.data()), name);
  if (std::ranges::count(chunk, 0) > 0) return false;
  for (std::size_t i = 0; i < rank; ++i) first[i] -= first[i] % chunk[i];

  for (Extents start = first, end = first;;) {
    for (std::size_t i = 0; i < rank; ++i) end[i] = start[i] + chunk[i] - 1;
    hsize_t bytes = 0;
    const bool stored = H5Dget_chunk_storage_size(dataset, start.data(), &bytes) >= 0 && bytes > 0;
    if (!stored && H5Sselect_intersect_block(region, start.data(), end.data()) != 0) return false;
    std::size_t axis = rank;
    for (; axis > 0 && end[axis - 1] >= last[axis - 1]; --axis) start[axis - 1] = first[axis - 1];
    if (axis == 0) return true;
    start[axis - 1] += chunk[axis - 1];
  }
}

/// The part of `selection`, which may be unlimited, that lies within the dataset as it is now.
Handle clipped(hid_t selection, hid_t dataset, const std::string& name) {
  Handle space(H5Dget_space(dataset), name);
  if (H5Sget_select_type(selection) == H5S_SEL_ALL) return space;
  const Extents shape = extents_of(*space, name);
  if (extents_of(selection, name).size() != shape.size()) {
    throw InputError("{} has the shape [{}], which has other axes than the ones that are mapped",
                     name, fmt::join(shape, ", "));
  }
  const Extents origin(shape.size());
  const Extents once(shape.size(), 1);
  checked(H5Sselect_copy(*space, selection), name);
  checked(H5Sselect_hyperslab(*space, H5S_SELECT_AND, origin.data(), nullptr, once.data(),
                              shape.data()),
          name);
  return space;
}

/// A mapping's name for a file or a dataset, in which %b stands for a block's number and %% for %.
std::string with_block(const std::string& pattern, int block) {
  std::string result;
  for (std::size_t i = 0; i < pattern.size(); ++i) {
    const bool escaped = pattern[i] == '%' && i + 1 < pattern.size();
    i += escaped ? 1 : 0;
    result += escaped && pattern[i] == 'b' ? std::to_string(block) : std::string(1, pattern[i]);
  }
  return result;
}

/// Looks for a source of a virtual dataset where HDF5 does, and in the same order.
std::optional<fs::path> find_source(hid_t dataset, fs::path source, const std::string& name) {
  fs::path own = file_of(dataset);
  if (source == ".") return own;
  std::vector<fs::path> candidates;
  if (source.is_absolute()) candidates.push_back(std::exchange(source, source.filename()));
  const char* variable = std::getenv("HDF5_VDS_PREFIX");
  std::istringstream prefixes(variable != nullptr ? variable : "");
  for (std::string prefix; std::getline(prefixes, prefix, ':');)
    candidates.push_back(prefix / source);
  const Handle access(H5Dget_access_plist(dataset), name);
  if (const std::string prefix = text_from(H5Pget_virtual_prefix, *access); !prefix.empty()) {
    candidates.push_back(prefix / source);
  }
  candidates.insert(candidates.end(), {own.parent_path() / source, source,
                                       fs::canonical(own).parent_path() / source});
  std::error_code unknown;
  for (const fs::path& path : candidates) {
    if (fs::exists(path, unknown)) return path;
  }
  return {};
}

/// Checks a dataset, and the sources behind it at any depth.
class SourceCheck {
 public:
  /// `selection` is the part of the dataset that will be read. Returns how many of its elements lie
  /// within the dataset's shape.
  hssize_t check(hid_t dataset, hid_t selection, const std::string& name, int depth) {
    const Handle layout(H5Dget_create_plist(dataset), name);
    const H5D_layout_t kind = H5Pget_layout(*layout);
    if (kind == H5D_VIRTUAL) check_virtual(dataset, *layout, name, depth);
    const Handle region = clipped(selection, dataset, name);
    const hssize_t count = checked(H5Sget_select_npoints(*region), name);
    if (count == 0) return 0;

    require_filters(*layout, name);
    if (H5Pget_external_count(*layout) > 0) {
      require_raw_files(dataset, *region, name);
    } else if ((kind == H5D_CONTIGUOUS && H5Dget_storage_size(dataset) == 0) ||
               (kind == H5D_CHUNKED && !has_chunks(dataset, *layout, *region, name))) {
      throw InputError(
          "{} claims the shape [{}], but some or all of it is missing: it was never written", name,
          fmt::join(extents_of(*region, name), ", "));
    }
    return count;
  }

  std::vector<Handle> take_handles() { return std::move(handles_); }

 private:
  /// What one mapping of a virtual dataset can get from its sources.
  struct Supply {
    std::string source;  ///< The last one, for messages.
    hssize_t count = 0;
  };

  void check_virtual(hid_t dataset, hid_t layout, const std::string& name, int depth) {
    if (depth > deepest_nesting) throw InputError("{} is among its own sources", name);
    std::size_t mappings = 0;
    checked(H5Pget_virtual_count(layout, &mappings), name);
    // The shape of a growing dataset depends on its sources, so they are all opened first.
    std::vector<Supply> supplies(mappings);
    for (std::size_t i = 0; i < mappings; ++i) {
      supplies[i] = open_sources(dataset, layout, i, name, depth);
    }

    const Handle space(H5Dget_space(dataset), name);
    const Extents shape = extents_of(*space, name);
    if (std::ranges::count(shape, 0) > 0) return;
    std::vector<std::uint8_t> mapped(
        element_count({.name = name, .shape = {shape.begin(), shape.end()}}, 1));
    for (std::size_t i = 0; i < mappings; ++i) {
      const Handle region = clipped(*Handle(H5Pget_virtual_vspace(layout, i), name), dataset, name);
      const hssize_t wanted = H5Sget_select_npoints(*region);
      if (supplies[i].count < wanted) {
        throw InputError("{} needs {} elements from {}, which has only {} of them", name, wanted,
                         supplies[i].source, supplies[i].count);
      }
      const std::uint8_t yes = 1;
      checked(H5Dfill(&yes, H5T_NATIVE_UINT8, mapped.data(), H5T_NATIVE_UINT8, *region), name);
    }
    if (const auto gap = std::ranges::find(mapped, 0); gap != mapped.end()) {
      throw InputError("{} is a virtual dataset, and has no source for its element {}", name,
                       describe_index({shape.begin(), shape.end()}, gap - mapped.begin()));
    }
  }

  /// A mapping has one source, or a numbered series that ends before the first that is missing.
  Supply open_sources(hid_t dataset, hid_t layout, std::size_t mapping, const std::string& name,
                      int depth) {
    const std::string files = text_from(H5Pget_virtual_filename, layout, mapping);
    const std::string paths = text_from(H5Pget_virtual_dsetname, layout, mapping);
    const Handle selection(H5Pget_virtual_srcspace(layout, mapping), name);
    const bool is_series = with_block(files + paths, 0) != with_block(files + paths, 1);
    Supply supply;
    for (int block = 0; block == 0 || is_series; ++block) {
      const std::string path = with_block(paths, block);
      const std::string file = with_block(files, block);
      supply.source = fmt::format("{} in \"{}\"", path, file);
      const std::string described = fmt::format("{} (a source of {})", supply.source, name);
      std::optional<Handle> source;
      if (const auto found = find_source(dataset, file, name)) {
        source =
            open_dataset(*handles_.emplace_back(open_file(*found, described)), path, described);
      }
      if (!source && block > 0) break;
      if (!source) throw InputError("{} cannot be found", described);
      supply.count +=
          check(*handles_.emplace_back(*std::move(source)), *selection, described, depth + 1);
    }
    return supply;
  }

  std::vector<Handle> handles_;
  /// HDF5 needs one more descriptor when it reads, to see that a source is open already.
  std::ifstream spare_descriptor_{"/dev/null"};
};

}  // namespace

Handle open_file(const fs::path& path, const std::string& name) {
  hid_t file = H5Fopen(path.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
  if (file >= 0) return {file, name};
  const std::string reason = hdf5_reason();
  // A file that is being written in SWMR mode admits only readers in that mode.
  file = H5Fopen(path.c_str(), H5F_ACC_RDONLY | H5F_ACC_SWMR_READ, H5P_DEFAULT);
  if (file < 0) throw InputError("cannot read {}: {}", name, reason);
  return {file, name};
}

std::optional<Handle> open_dataset(hid_t file, const fs::path& path, const std::string& name) {
  // One link at a time, to tell a name that is absent from a link that is broken.
  Handle object(H5Oopen(file, "/", H5P_DEFAULT), name);
  std::string described = name;
  for (const fs::path& link : path.relative_path()) {
    if (link.empty() || link == ".") continue;
    if (checked(H5Lexists(*object, link.c_str(), H5P_DEFAULT), name) == 0) return {};
    if (const std::string target = target_of(*object, link.c_str(), name); !target.empty()) {
      described = fmt::format("{}, which links to {}", name, target);
    }
    object = Handle(H5Oopen(*object, link.c_str(), H5P_DEFAULT), described);
  }
  if (H5Iget_type(*object) != H5I_DATASET) throw InputError("{} is not a dataset", name);
  return object;
}

void find_raw_files(Handle& dataset, const std::string& name) {
  const std::vector<RawFile> raw = raw_files_of(*dataset, name);
  const fs::path folder = file_of(*dataset).parent_path();
  if (raw.empty() || fs::exists(raw[0].path) || !fs::exists(folder / raw[0].path)) return;
  const Handle access(H5Pcreate(H5P_DATASET_ACCESS), name);
  checked(H5Pset_efile_prefix(*access, folder.c_str()), name);
  const std::string path = text_from(H5Iget_name, *dataset);
  // A dataset keeps its prefix while it is open, so only its file stays open in between.
  dataset = Handle(H5Iget_file_id(*dataset), name);
  dataset = Handle(H5Dopen2(*dataset, path.c_str(), *access), name);
}

std::vector<Handle> require_complete(hid_t dataset, const std::string& name) {
  // All the sources are open at once, and there may be thousands.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  SourceCheck sources;
  const Handle everything(H5Screate(H5S_SCALAR), name);  // A new space has all of itself selected.
  sources.check(dataset, *everything, name, 0);
  return sources.take_handles();
}

}  // namespace train
