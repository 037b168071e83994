#include "checkpoint/format/metadata.hpp"

#include <algorithm>
#include <limits>

#include "checkpoint/format/damage.hpp"
#include "checkpoint/format/datasets.hpp"
#include "checkpoint/format/packing.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

bool names_our_format(hid_t file) {
  if (const auto name = read_text_attribute(file, "format")) return name == format_name;
  // h5py rewrites a string with a variable length, which is not safe to read from a damaged file.
  return h5_check(H5Aexists(file, "format"), "look for an attribute") > 0 &&
         h5_check(H5Lexists(file, checksums_path, H5P_DEFAULT), "look for the checksums") > 0;
}

std::int64_t required_integer(hid_t file, const char* name, std::int64_t least, std::int64_t most) {
  const std::optional<std::int64_t> value = read_integer_attribute(file, name);
  if (!value || *value < least || *value > most) {
    fail(ErrorCode::corrupt, "its attribute \"{}\" is missing or out of range", name);
  }
  return *value;
}

std::string required_text(hid_t file, const char* name) {
  std::optional<std::string> text = read_text_attribute(file, name);
  if (!text) fail(ErrorCode::corrupt, "its attribute \"{}\" is missing", name);
  return std::move(*text);
}

constexpr std::int64_t no_bound = std::numeric_limits<std::int64_t>::max();

/// Comes before any other check, since a later format may differ in everything else.
void refuse_newer_format(hid_t file) {
  const std::int64_t version = read_integer_attribute(file, "format_version").value_or(0);
  if (version > current_format_version) {
    fail(ErrorCode::unsupported,
         "it has format version {}, but Lockstep {} reads only up to version {}. Use a newer "
         "Lockstep.",
         version, LOCKSTEP_VERSION, current_format_version);
  }
}

void read_attributes(hid_t file, Metadata& metadata) {
  refuse_newer_format(file);
  if (!names_our_format(file)) {
    fail(ErrorCode::unsupported,
         "it is an HDF5 file, but not a checkpoint: it lacks the attribute format = \"{}\". "
         "load_parameters can take tensors from it.",
         format_name);
  }
  metadata.format_version =
      static_cast<int>(required_integer(file, "format_version", 1, current_format_version));
  metadata.step = required_integer(file, "step", 0, no_bound);
  metadata.ranks =
      static_cast<int>(required_integer(file, "ranks", 1, std::numeric_limits<int>::max()));
  metadata.library_version = required_text(file, "library_version");
  metadata.created = required_text(file, "created");
  metadata.labels = {.score = read_real_attribute(file, "score"),
                     .permanent = read_integer_attribute(file, "permanent").value_or(0) != 0};
}

/// Bounds all later work by the size of the file, whatever its metadata claims.
void check_storage(const std::vector<Dataset>& datasets, std::int64_t file_bytes) {
  std::int64_t total = 0;
  for (const auto& [array, obstacle, broken_link, raw, offset] : datasets) {
    if (!obstacle.empty()) {
      fail(ErrorCode::corrupt, "{} is not an array of numbers: it {}", array.path, obstacle);
    }
    const std::int64_t bytes = byte_count(array);
    if (!raw) {
      fail(ErrorCode::unsupported,
           "{} is {}, but chunked, compressed or byte-swapped, which no checkpoint is. Use "
           "the original file.",
           array.path, describe(array.type, array.shape));
    }
    total += bytes;
    if (total > file_bytes || (bytes > 0 && (offset < 0 || offset > file_bytes - bytes))) {
      fail(ErrorCode::corrupt, "{} claims {} bytes, which the file does not hold", array.path,
           bytes);
    }
  }
}

/// Moves the arrays into the catalog, and returns the one that holds their checksums.
Dataset place_arrays(std::vector<Dataset> datasets, Metadata& metadata) {
  std::optional<Dataset> table;
  std::int64_t blocks = 0;
  for (Dataset& dataset : datasets) {
    if (dataset.array.path == checksums_path) {
      table = std::move(dataset);
      continue;
    }
    metadata.placements.push_back({.offset = dataset.offset, .first_checksum = blocks});
    blocks += block_count(byte_count(dataset.array));
    metadata.arrays.push_back(std::move(dataset.array));
  }
  if (!table) fail(ErrorCode::corrupt, "it lacks {}", checksums_path);
  if (table->array.type != u64 || table->array.shape != Shape{blocks}) {
    fail(ErrorCode::corrupt, "{} is {} where its arrays need u64[{}], so some were changed",
         checksums_path, describe(table->array.type, table->array.shape), blocks);
  }
  return std::move(*table);
}

/// The signature is at the start of the file, or after a user block of 512 bytes times 2^n.
void require_hdf5_signature(const File& file) {
  constexpr std::string_view signature = "\211HDF\r\n\032\n";
  std::string found(signature.size(), '\0');
  const std::int64_t last = file.size() - std::ssize(found);
  for (std::int64_t at = 0; at <= last; at = std::max<std::int64_t>(2 * at, 512)) {
    file.read(found.data(), std::ssize(found), at);
    if (found == signature) return;
  }
  // Under a checkpoint's name this is damage, but elsewhere it may be a healthy file of another
  // kind.
  fail(ErrorCode::corrupt, "\"{}\" is not an HDF5 file: it lacks HDF5's signature", file.path());
}

/// Lists the fields for a `Packer` or an `Unpacker`, so that the two cannot disagree.
template <class Archive, class AnyMetadata>
void serialize(Archive& archive, AnyMetadata& metadata) {
  archive(metadata.format_version, metadata.step, metadata.ranks, metadata.library_version,
          metadata.created, metadata.labels, metadata.file_bytes, metadata.placements,
          metadata.checksums);
  if constexpr (!std::is_const_v<AnyMetadata>) metadata.arrays.resize(metadata.placements.size());
  for (auto& array : metadata.arrays) archive(array.path, array.type, array.shape);
}

}  // namespace

Metadata read_metadata(const File& file) {
  Metadata metadata{.file_bytes = file.size()};
  require_hdf5_signature(file);
  Dataset table;
  naming_file(file.path(), [&] {
    std::vector<Dataset> datasets;
    with_hdf5([&] {
      const Hid opened = open_hdf5(file.path());
      read_attributes(opened, metadata);
      datasets = list_datasets(opened, OtherFiles::refuse);
    });
    check_storage(datasets, metadata.file_bytes);
    table = place_arrays(std::move(datasets), metadata);
  });
  metadata.checksums.resize(element_count(table.array.shape));
  file.read(metadata.checksums.data(), byte_count(table.array), table.offset);
  return metadata;
}

Labels read_labels(const std::string& path) {
  Metadata metadata;
  try {
    require_hdf5_signature(File::to_read(path));
    naming_file(path, [&] { with_hdf5([&] { read_attributes(open_hdf5(path), metadata); }); });
  } catch (const Error& error) {
    if (error.code() != ErrorCode::corrupt && error.code() != ErrorCode::unsupported) throw;
  }
  return metadata.labels;
}

bool is_checkpoint(const File& file) {
  require_hdf5_signature(file);
  bool result = false;
  naming_file(file.path(),
              [&] { with_hdf5([&] { result = names_our_format(open_hdf5(file.path())); }); });
  return result;
}

std::string pack(const Metadata& metadata) {
  Packer packer;
  serialize(packer, metadata);
  return packer.take();
}

Metadata unpack_metadata(std::string_view bytes) {
  Metadata metadata;
  Unpacker unpacker(bytes);
  serialize(unpacker, metadata);
  return metadata;
}

}  // namespace lockstep::detail::inline checkpoint
