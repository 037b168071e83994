#include "checkpoint/format/layout.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>
#include <numeric>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "checkpoint/format/hdf5.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

std::int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

/// `ulimit -f` also applies to a file in memory, where passing it would kill the process in HDF5.
void check_size_limit(const std::vector<ArrayInfo>& arrays) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
  std::int64_t most = 4 * page_bytes();
  for (const ArrayInfo& array : arrays) {
    const std::int64_t bytes = byte_count(array);
    most += bytes + (8 * block_count(bytes)) + (2 * page_bytes()) + (4 * std::ssize(array.path));
  }
  if (static_cast<rlim_t>(most) > limit.rlim_cur) {
    fail(ErrorCode::io,
         "a checkpoint may take {}, but the size of a file is limited to {}. Raise ulimit -f.",
         describe_bytes(most), describe_bytes(static_cast<std::int64_t>(limit.rlim_cur)));
  }
}

File memory_file() {
  const int descriptor = memfd_create("lockstep-layout", MFD_CLOEXEC);
  if (descriptor < 0) fail_io(errno, "create a file in memory for", "the checkpoint's layout");
  return {descriptor, fmt::format("/proc/self/fd/{}", descriptor)};
}

Hid image_access() {
  constexpr std::string_view action = "set up the file";
  Hid access = unlocked_access();
  // The default driver insists on resolving the name, and a file in memory has none.
  h5_check(H5Pset_fapl_stdio(access), action);
  // The oldest format whose metadata has checksums.
  h5_check(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18), action);
  h5_check(H5Pset_alignment(access, least_aligned_bytes, page_bytes()), action);
  return access;
}

/// Runs HDF5 calls on the file in memory. Their errors must not be taken for a damaged checkpoint.
void edit_image(const std::function<void()>& edit) {
  try {
    with_hdf5(edit);
  } catch (const Error& error) {
    fail(error.code() == ErrorCode::corrupt ? ErrorCode::io : error.code(),
         "cannot lay out a checkpoint: {}", error.message());
  }
}

/// Makes datasets whose space is set aside at once and left unwritten.
class DatasetMaker {
 public:
  DatasetMaker() {
    h5_check(H5Pset_create_intermediate_group(naming_, 1), action);
    h5_check(H5Pset_char_encoding(naming_, H5T_CSET_UTF8), action);
    h5_check(H5Pset_layout(storage_, H5D_CONTIGUOUS), action);
    h5_check(H5Pset_alloc_time(storage_, H5D_ALLOC_TIME_EARLY), action);
    h5_check(H5Pset_fill_time(storage_, H5D_FILL_TIME_NEVER), action);
    h5_check(H5Pset_obj_track_times(storage_, false), action);
  }

  /// Returns the offset of the data.
  [[nodiscard]] std::int64_t make(hid_t file, const ArrayInfo& array) const {
    const Hid dataset(H5Dcreate2(file, array.path.c_str(), hdf5_type(array.type),
                                 hdf5_space(array.shape), naming_, storage_, H5P_DEFAULT),
                      "create " + array.path);
    if (array.type == bf16) write_attribute(dataset, type_attribute, name_of(bf16));
    if (byte_count(array) == 0) return 0;
    return h5_check(static_cast<std::int64_t>(H5Dget_offset(dataset)), "find a dataset's offset");
  }

 private:
  static constexpr std::string_view action = "set up a dataset";
  Hid naming_{H5Pcreate(H5P_LINK_CREATE), action};
  Hid storage_{H5Pcreate(H5P_DATASET_CREATE), action};
};

void write_step_and_time(hid_t file, std::int64_t step) {
  const std::time_t time = std::time(nullptr);
  std::tm utc{};
  std::array<char, 32> created{};
  const std::size_t length =
      std::strftime(created.data(), created.size(), "%FT%TZ", gmtime_r(&time, &utc));
  write_attribute(file, "step", step);
  write_attribute(file, "created", {created.data(), length});
}

void write_labels(hid_t file, const Labels& labels) {
  labels.score ? write_real_attribute(file, "score", *labels.score)
               : remove_attribute(file, "score");
  labels.permanent ? write_attribute(file, "permanent", 1) : remove_attribute(file, "permanent");
}

}  // namespace

FileLayout::FileLayout(const std::vector<ArrayInfo>& arrays, int ranks)
    : arrays_(arrays), image_(memory_file()), placements_(arrays.size()) {
  check_size_limit(arrays);
  std::vector<std::size_t> by_path(arrays.size());
  std::iota(by_path.begin(), by_path.end(), 0);
  std::ranges::sort(by_path, {}, [&](std::size_t i) -> const auto& { return arrays[i].path; });
  for (const std::size_t i : by_path) {
    placements_[i].first_checksum = blocks_;
    blocks_ += block_count(byte_count(arrays[i]));
  }
  edit_image([&] { create(arrays, ranks); });
  find_gaps(arrays);
}

void FileLayout::create(const std::vector<ArrayInfo>& arrays, int ranks) {
  Hid file(H5Fcreate(image_.path().c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, image_access()),
           "create a file in memory");
  write_attribute(file, "format", format_name);
  write_attribute(file, "format_version", current_format_version);
  write_attribute(file, "ranks", ranks);
  write_attribute(file, "library_version", LOCKSTEP_VERSION);
  write_step_and_time(file, 0);

  const DatasetMaker maker;
  checksums_offset_ = maker.make(file, {checksums_path, u64, {blocks_}});
  for (std::size_t i = 0; i < arrays.size(); ++i)
    placements_[i].offset = maker.make(file, arrays[i]);
  file.close();
}

void FileLayout::find_gaps(const std::vector<ArrayInfo>& arrays) {
  std::vector<Span> aligned;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const std::int64_t bytes = byte_count(arrays[i]);
    if (bytes < least_aligned_bytes) continue;
    if (placements_[i].offset % page_bytes() != 0) {
      fail(ErrorCode::internal, "HDF5 did not start {} on a page", arrays[i].path);
    }
    aligned.push_back({placements_[i].offset, placements_[i].offset + bytes});
  }
  std::ranges::sort(aligned, {}, &Span::begin);
  std::int64_t begin = 0;
  for (const Span& array : aligned) gaps_.push_back({std::exchange(begin, array.end), array.begin});
  gaps_.push_back({begin, image_.size()});
}

void FileLayout::set_step(std::int64_t step, const Labels& labels) {
  require_within_size_limit(file_bytes(), "a checkpoint");
  edit_image([&] {
    Hid file(H5Fopen(image_.path().c_str(), H5F_ACC_RDWR, image_access()), "open a file in memory");
    write_step_and_time(file, step);
    write_labels(file, labels);
    file.close();
  });
  gaps_.back().end = image_.size();
}

void FileLayout::copy_to(const File& file) const {
  std::vector<std::byte> buffer(mib);
  for (const Span& gap : gaps_) {
    for (std::int64_t at = gap.begin; at < gap.end; at += mib) {
      const std::int64_t bytes = std::min(mib, gap.end - at);
      image_.read(buffer.data(), bytes, at);
      file.write(buffer.data(), bytes, at);
    }
  }
}

}  // namespace lockstep::detail::inline checkpoint
