#include "checkpoint/format/hdf5.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/error.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

struct Diagnosis {
  ErrorCode code = ErrorCode::corrupt;
  std::string cause;
};

herr_t diagnose(unsigned depth, const H5E_error2_t* entry, void* result) noexcept {
  auto& diagnosis = *static_cast<Diagnosis*>(result);
  const std::string_view text = entry->desc != nullptr ? entry->desc : "";
  if (depth == 0) {
    diagnosis.cause = text;
    if (entry->min_num == H5E_NOSPACE || entry->min_num == H5E_CANTALLOC) {
      diagnosis.code = ErrorCode::out_of_memory;
    }
  }
  // HDF5's own classes call a bad address a read error too. Only a system call leaves an errno.
  if (text.find("errno = ") != std::string_view::npos) diagnosis.code = ErrorCode::io;
  return 0;
}

Hid copy_type(hid_t type) { return {H5Tcopy(type), "copy a type"}; }

/// IEEE binary16, as h5py defines it.
Hid half_type() {
  Hid type = copy_type(H5T_IEEE_F32LE);
  h5_check(H5Tset_fields(type, 15, 10, 5, 0, 10), "define f16");
  h5_check(H5Tset_size(type, 2), "define f16");
  h5_check(H5Tset_ebias(type, 15), "define f16");
  return type;
}

bool has_attribute(hid_t object, const char* name) {
  return h5_check(H5Aexists(object, name), "look for an attribute") > 0;
}

void write_scalar_attribute(hid_t object, const char* name, hid_t type, const void* value) {
  const Hid attribute(has_attribute(object, name) ? H5Aopen(object, name, H5P_DEFAULT)
                                                  : H5Acreate2(object, name, type, hdf5_space({}),
                                                               H5P_DEFAULT, H5P_DEFAULT),
                      "make an attribute");
  h5_check(H5Awrite(attribute, type, value), "write an attribute");
}

struct ScalarAttribute {
  Hid attribute;
  Hid type;
};

std::optional<ScalarAttribute> open_scalar_attribute(hid_t object, const char* name,
                                                     H5T_class_t kind) {
  constexpr std::string_view action = "open an attribute";
  if (!has_attribute(object, name)) return {};
  Hid attribute(H5Aopen(object, name, H5P_DEFAULT), action);
  Hid type(H5Aget_type(attribute), action);
  const Hid space(H5Aget_space(attribute), action);
  if (H5Tget_class(type) != kind || H5Sget_simple_extent_npoints(space) != 1) return {};
  return ScalarAttribute{std::move(attribute), std::move(type)};
}

Hid reading_access() {
  // HDF5 refuses to open a file twice through one driver with different properties. The log
  // driver, with nothing to log, acts as the default driver, but the host is unlikely to use it.
  Hid access = unlocked_access();
  h5_check(H5Pset_fapl_log(access, nullptr, 0, 0), "choose a driver");
  // Each object is read once, so HDF5 sees only cache misses and would grow its cache to a GB.
  H5AC_cache_config_t cache = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};
  h5_check(H5Pget_mdc_config(access, &cache), "size the cache");
  cache.max_size = cache.initial_size;
  h5_check(H5Pset_mdc_config(access, &cache), "size the cache");
  return access;
}

std::recursive_mutex& hdf5_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

template <class Function>
std::string library_of(Function* function) {
  Dl_info info{};
  const bool found = dladdr(reinterpret_cast<void*>(function), &info) != 0;
  return found && info.dli_fname != nullptr ? info.dli_fname : "the program";
}

/// A process has one definition of each unversioned symbol, so a host's own HDF5 receives
/// Lockstep's calls too. If it is older or was linked statically, it receives only some of them,
/// and the two libraries then work together only if they are the very same release.
void require_usable_hdf5() {
  const std::string series =
      H5_VERS_MAJOR == 1 ? fmt::format("1.{}.", H5_VERS_MINOR) : fmt::format("{}.", H5_VERS_MAJOR);
  const std::string library = library_of(H5get_libversion);
  const bool whole = library == library_of(H5Pset_file_locking) &&
                     library == library_of(H5Pset_fapl_log) &&
                     library == library_of(H5Pset_fapl_stdio);
  const std::string built = fmt::format("{}.{}.{}", H5_VERS_MAJOR, H5_VERS_MINOR, H5_VERS_RELEASE);
  if (hdf5_version() == built || (whole && hdf5_version().starts_with(series))) return;
  fail(ErrorCode::unsupported,
       "Lockstep was built with HDF5 {}, but its calls reach {}HDF5 {} in {}. Two such "
       "libraries cannot share a process. Link the program and Lockstep with the same shared HDF5 "
       "(configure --with-hdf5).",
       built, whole ? "" : "parts of ", hdf5_version(), library);
}

}  // namespace

std::string hdf5_version() {
  const std::scoped_lock lock(hdf5_mutex());
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  H5get_libversion(&major, &minor, &release);
  return fmt::format("{}.{}.{}", major, minor, release);
}

void with_hdf5(const std::function<void()>& action) {
  const std::scoped_lock lock(hdf5_mutex());
  static bool usable = false;
  if (!usable) require_usable_hdf5();
  usable = true;
  std::exception_ptr error;
  H5E_BEGIN_TRY {
    try {
      action();
    } catch (...) {
      error = std::current_exception();
    }
    H5Eclear2(H5E_DEFAULT);
  }
  H5E_END_TRY;
  if (error) std::rethrow_exception(error);
}

void fail_hdf5(std::string_view action) {
  Diagnosis diagnosis;
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, diagnose, &diagnosis);
  std::erase(diagnosis.cause, '\n');
  fail(diagnosis.code, "HDF5 cannot {} ({})", action, diagnosis.cause);
}

Hid unlocked_access() {
  Hid access(H5Pcreate(H5P_FILE_ACCESS), "make properties");
  h5_check(H5Pset_file_locking(access, false, true), "turn off file locking");
  return access;
}

Hid open_hdf5(const std::string& path) {
  return {H5Fopen(path.c_str(), H5F_ACC_RDONLY, reading_access()), "open it"};
}

Hid object_access() {
  Hid access(H5Pcreate(H5P_DATASET_ACCESS), "make properties");
  h5_check(H5Pset_elink_fapl(access, reading_access()), "set how to follow links");
  return access;
}

Hid hdf5_type(DType type) {
  switch (type) {
    case f16:
      return half_type();
    case f32:
      return copy_type(H5T_IEEE_F32LE);
    case f64:
      return copy_type(H5T_IEEE_F64LE);
    case i8:
      return copy_type(H5T_STD_I8LE);
    case u8:
      return copy_type(H5T_STD_U8LE);
    case i16:
      return copy_type(H5T_STD_I16LE);
    case bf16:
    case u16:
      return copy_type(H5T_STD_U16LE);
    case i32:
      return copy_type(H5T_STD_I32LE);
    case u32:
      return copy_type(H5T_STD_U32LE);
    case i64:
      return copy_type(H5T_STD_I64LE);
    case u64:
      return copy_type(H5T_STD_U64LE);
  }
  fail(ErrorCode::internal, "{} is not an element type", static_cast<int>(type));
}

Hid hdf5_space(const Shape& shape) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return {shape.empty()
              ? H5Screate(H5S_SCALAR)
              : H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr),
          "describe a shape"};
}

Shape shape_of_space(hid_t space) {
  std::array<hsize_t, H5S_MAX_RANK> extents{};
  const int dimensions =
      h5_check(H5Sget_simple_extent_dims(space, extents.data(), nullptr), "read a shape");
  return {extents.begin(), extents.begin() + dimensions};
}

void write_attribute(hid_t object, const char* name, std::string_view text) {
  const Hid type = copy_type(H5T_C_S1);
  h5_check(H5Tset_size(type, text.size()), "define a string");
  h5_check(H5Tset_strpad(type, H5T_STR_NULLPAD), "define a string");
  write_scalar_attribute(object, name, type, text.data());
}

void write_attribute(hid_t object, const char* name, std::int64_t value) {
  write_scalar_attribute(object, name, H5T_STD_I64LE, &value);
}

void write_real_attribute(hid_t object, const char* name, double value) {
  write_scalar_attribute(object, name, H5T_IEEE_F64LE, &value);
}

void remove_attribute(hid_t object, const char* name) {
  if (has_attribute(object, name)) h5_check(H5Adelete(object, name), "remove an attribute");
}

std::optional<double> read_real_attribute(hid_t object, const char* name) {
  const auto found = open_scalar_attribute(object, name, H5T_FLOAT);
  if (!found || H5Tequal(found->type, H5T_IEEE_F64LE) <= 0) return {};
  double value = 0;
  h5_check(H5Aread(found->attribute, H5T_IEEE_F64LE, &value), "read an attribute");
  return value;
}

std::optional<std::string> read_text_attribute(hid_t object, const char* name) {
  constexpr std::size_t longest = 256;
  const auto found = open_scalar_attribute(object, name, H5T_STRING);
  if (!found || H5Tis_variable_str(found->type) != 0 || H5Tget_size(found->type) > longest) {
    return {};
  }
  std::string text(longest + 1, '\0');
  h5_check(H5Aread(found->attribute, found->type, text.data()), "read an attribute");
  text.resize(text.find('\0'));
  return text;
}

std::optional<std::int64_t> read_integer_attribute(hid_t object, const char* name) {
  const auto found = open_scalar_attribute(object, name, H5T_INTEGER);
  if (!found || H5Tget_size(found->type) > sizeof(std::int64_t)) return {};
  std::int64_t value = 0;
  h5_check(H5Aread(found->attribute, H5T_NATIVE_INT64, &value), "read an attribute");
  return value;
}

}  // namespace lockstep::detail::inline checkpoint
