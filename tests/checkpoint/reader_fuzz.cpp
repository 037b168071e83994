// Reads any bytes as a checkpoint, and as a plain file or safetensors to take parameters from.
//
// HDF5's checksums stop nearly every change to a file's metadata before it reaches our code. So an
// input that starts as neither kind of file does is a recipe, from which HDF5 writes a sound file
// with odd contents.
#include <unistd.h>

#include <lockstep/error.hpp>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>

#include "checkpoint/exchange/safetensors_format.hpp"
#include "checkpoint/format/format.hpp"
#include "checkpoint/format/hdf5.hpp"
#include "checkpoint/format/plain_file.hpp"

namespace lockstep::detail {
namespace {

/// HDF5 wants a file with a name.
struct Input {
  std::string path =
      std::filesystem::temp_directory_path() / ("reader-fuzz-" + std::to_string(getpid()));
  ~Input() { unlink(path.c_str()); }
};

/// Makes one choice a byte.
class Recipe {
 public:
  explicit Recipe(std::span<const std::uint8_t> bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    if (rest_.empty()) return *choices.begin();
    return choices.begin()[std::exchange(rest_, rest_.subspan(1)).front() % choices.size()];
  }

 private:
  std::span<const std::uint8_t> rest_;
};

const char* pick_path(Recipe& recipe) {
  return recipe.pick({"/checksums", "/a", "/g/a", "/g/b", "/g", "/g/h/%2F", "/"});
}

// HDF5 refuses many of these, which leaves the file as it was.
void add_dataset(hid_t file, Recipe& recipe) {
  const char* path = pick_path(recipe);
  const hid_t type = recipe.pick({H5T_STD_U64LE, H5T_STD_U16LE, H5T_IEEE_F32LE, H5T_IEEE_F64BE,
                                  H5T_STD_I8LE, H5T_NATIVE_LDOUBLE, H5T_C_S1});
  Shape shape(recipe.pick({1, 0, 2, 3, 17}));
  for (auto& extent : shape) extent = recipe.pick<std::int64_t>({1, 0, 2, 3, 9000, 1LL << 40});
  const Hid naming(H5Pcreate(H5P_LINK_CREATE), "");
  const Hid storage(H5Pcreate(H5P_DATASET_CREATE), "");
  H5Pset_create_intermediate_group(naming, 1);
  const std::vector<hsize_t> chunk(shape.size(), 1);
  const int kind = recipe.pick({0, 1, 2});
  if (kind == 0 && shape.size() < 2 && (shape.empty() || shape[0] <= 9000)) {
    H5Pset_alloc_time(storage, H5D_ALLOC_TIME_EARLY);
  }
  if (kind == 1) H5Pset_chunk(storage, static_cast<int>(chunk.size()), chunk.data());
  const hid_t made = H5Dcreate2(file, path, type, hdf5_space(shape), naming, storage, H5P_DEFAULT);
  if (made < 0) return;
  const Hid dataset(made, "");
  if (recipe.pick({false, true})) write_attribute(dataset, type_attribute, "bf16");
}

void cook(const std::string& path, Recipe recipe) {
  const Hid file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT), "");
  for (const char* name : {"format", "library_version", "created"}) {
    const std::size_t length = recipe.pick({8, 3, 256, 300});
    write_attribute(file, name, std::string(format_name).append(300, 'x').substr(0, length));
  }
  for (const char* name : {"format_version", "step", "ranks"}) {
    write_attribute(file, name, recipe.pick<std::int64_t>({1, 2, 0, -1, 1LL << 40}));
  }
  for (int objects = 0; objects < 12 && !recipe.empty(); ++objects) {
    const int kind = recipe.pick({0, 0, 0, 1, 2, 3});
    if (kind == 0) add_dataset(file, recipe);
    if (kind == 0) continue;
    const char* from = pick_path(recipe);
    const char* to = pick_path(recipe);
    if (kind == 1) H5Lcreate_soft(to, file, from, H5P_DEFAULT, H5P_DEFAULT);
    if (kind == 2) H5Lcreate_hard(file, to, file, from, H5P_DEFAULT, H5P_DEFAULT);
    if (kind == 3) H5Lcreate_external("absent.h5", to, file, from, H5P_DEFAULT, H5P_DEFAULT);
  }
}

void read_as_checkpoint(const std::string& path) {
  const CheckpointFile file(path);
  std::int64_t bytes = 0;
  for (const ArrayInfo& array : file.arrays()) {
    bytes += byte_count(array);
    if (file.find(array.path) != &array || bytes > file.bytes()) std::abort();
  }
  file.verify();
}

void read_as_plain_file(const std::string& path) {
  const PlainFile file(path);
  for (const ArrayInfo& array : file.arrays()) {
    const std::int64_t total = element_count(array.shape);
    const std::int64_t count = std::min<std::int64_t>(total - (total / 3), 1000);
    std::vector<std::byte> data(count * size_of(array.type));
    file.read(array, data.data(), total / 3, count);
  }
}

void read_as_safetensors(const std::string& path) {
  const File file = File::to_read(path);
  for (const HeaderEntry& entry : read_header(file)) {
    if (entry.offset + entry.bytes > file.size()) std::abort();
  }
}

void read_anything(std::span<const std::uint8_t> bytes) {
  static const Input input;
  const bool is_hdf5 = !bytes.empty() && bytes.front() == 0x89;
  const bool is_safetensors = bytes.size() > 8 && bytes[8] == '{';
  if (is_hdf5 || is_safetensors) {
    std::ofstream(input.path, std::ios::binary)
        .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  } else {
    with_hdf5([&] { cook(input.path, Recipe(bytes)); });
  }
  for (const auto read : {read_as_checkpoint, read_as_plain_file, read_as_safetensors}) {
    try {
      read(input.path);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::internal) std::abort();
    }
  }
}

}  // namespace
}  // namespace lockstep::detail

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  lockstep::detail::read_anything({data, size});
  return 0;
}
