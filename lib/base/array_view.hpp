#pragma once

#include <lockstep/array_view.hpp>

#include "base/access.hpp"
#include "base/shape.hpp"

namespace lockstep::detail::inline base {

inline std::string describe(const ArrayView& array) {
  return describe(array.type(), array.shape());
}

/// The size of a caller's array. Refuses, under the name `what`, one that cannot be read.
inline std::int64_t checked_bytes(const ArrayView& array, std::string_view what) {
  std::int64_t bytes = 0;
  try {
    bytes = size_of(array.type()) * element_count(array.shape());
  } catch (const Error& error) {
    fail(error.code(), "{} is not a usable array: {}", what, error.message());
  }
  if (bytes == 0) return 0;
  require(array.data() != nullptr, "{} is a null pointer", what);
  require(reinterpret_cast<std::uintptr_t>(array.data()) % size_of(array.type()) == 0,
          "{} is not aligned for {}", what, name_of(array.type()));
  return bytes;
}

}  // namespace lockstep::detail::inline base
