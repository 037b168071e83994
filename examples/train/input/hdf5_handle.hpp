// HDF5's C interface, with exceptions and owners.
#pragma once

#include <hdf5.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "array.hpp"

namespace train {

/// HDF5's innermost reason for the failure of the last call.
inline std::string hdf5_reason() {
  std::string reason;
  const auto keep_first = [](unsigned depth, const H5E_error2_t* error, void* text) {
    if (depth == 0) *static_cast<std::string*>(text) = error->desc;
    return herr_t{0};
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_first, &reason);
  return reason;
}

/// Throws if a call has failed. `name` is what the message says cannot be read.
template <class Result>
Result checked(Result result, const std::string& name) {
  if (result < 0) throw InputError("cannot read {}: {}", name, hdf5_reason());
  return result;
}

class Handle {
 public:
  Handle(hid_t id, const std::string& name) : id_(checked(id, name)) {}
  ~Handle() {
    if (id_ >= 0) H5Idec_ref(id_);
  }
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }

  [[nodiscard]] hid_t operator*() const { return id_; }

 private:
  hid_t id_;
};

using Extents = std::vector<hsize_t>;

inline Extents extents_of(hid_t space, const std::string& name) {
  std::array<hsize_t, H5S_MAX_RANK> extents{};
  const int rank = checked(H5Sget_simple_extent_dims(space, extents.data(), nullptr), name);
  return {extents.begin(), extents.begin() + rank};
}

}  // namespace train
