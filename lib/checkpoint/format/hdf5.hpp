// The little of HDF5 that checkpoints need, with errors as exceptions.
#pragma once

#include <hdf5.h>

#include <lockstep/types.hpp>

#include <functional>
#include <optional>
#include <string>
#include <string_view>

// Flags such as H5F_ACC_RDONLY abort the process if the loaded HDF5 is another release than the
// headers. `with_hdf5` makes that check itself, and throws instead.
#undef H5CHECK
#define H5CHECK

namespace lockstep::detail::inline checkpoint {

/// Runs `action` under the process's HDF5 lock, with the host program's error handler turned off.
/// HDF5 is not thread-safe, so every call to it, or to the rest of this header, belongs in here.
/// Throws `ErrorCode::unsupported` if the host program has brought an HDF5 that Lockstep cannot
/// use.
void with_hdf5(const std::function<void()>& action);

/// The version of the HDF5 that Lockstep's calls reach, such as "1.10.8".
std::string hdf5_version();

/// Throws HDF5's latest error, as "HDF5 cannot ACTION (cause)". The code is `corrupt` unless a
/// system call failed or memory ran out.
[[noreturn]] void fail_hdf5(std::string_view action);

template <class Result>
Result h5_check(Result result, std::string_view action) {
  if (result < 0) fail_hdf5(action);
  return result;
}

/// Owns an identifier of any kind.
class Hid {
 public:
  Hid() = default;
  Hid(hid_t result, std::string_view action) : id_(h5_check(result, action)) {}
  Hid(Hid&& other) noexcept : id_(std::exchange(other.id_, -1)) {}
  Hid& operator=(Hid&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Hid() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }  // NOLINT(google-explicit-constructor): it is one
  /// Closes a file that was written, which can fail.
  void close() { h5_check(H5Idec_ref(std::exchange(id_, -1)), "close the file"); }

 private:
  hid_t id_ = -1;
};

/// Properties for opening a file without locking it, which many cluster file systems cannot do.
Hid unlocked_access();
/// Opens a file to read, even if the host program has it open with other properties.
Hid open_hdf5(const std::string& path);
/// Properties for opening an object, with which an external link's file is opened the same way.
Hid object_access();

/// Calls an HDF5 function that fills a buffer with a name, and returns the name's length.
template <class Getter>
std::string read_name(Getter getter) {
  std::string name(h5_check(getter(nullptr, 0), "read a name"), '\0');
  h5_check(getter(name.data(), name.size() + 1), "read a name");
  return name;
}

/// The little-endian type that stores `type`.
Hid hdf5_type(DType type);
Hid hdf5_space(const Shape& shape);
Shape shape_of_space(hid_t space);

/// Text has a fixed length. `write_attribute` replaces an attribute's value, or creates it.
void write_attribute(hid_t object, const char* name, std::string_view text);
void write_attribute(hid_t object, const char* name, std::int64_t value);
void write_real_attribute(hid_t object, const char* name, double value);
/// It does nothing if there is no such attribute.
void remove_attribute(hid_t object, const char* name);
/// Empty unless the attribute is there and is one short, fixed-length string, one integer or one
/// f64.
std::optional<std::string> read_text_attribute(hid_t object, const char* name);
std::optional<std::int64_t> read_integer_attribute(hid_t object, const char* name);
std::optional<double> read_real_attribute(hid_t object, const char* name);

}  // namespace lockstep::detail::inline checkpoint
