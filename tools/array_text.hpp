// What `lockstep inspect` and `diff` say of an array.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/checkpoint_file.hpp>

#include <functional>
#include <numeric>

namespace lockstep::tools {

inline std::int64_t elements(const ArrayInfo& array) {
  return std::accumulate(array.shape.begin(), array.shape.end(), std::int64_t{1},
                         std::multiplies<>());
}

/// Such as "f32[256,512]".
inline std::string type_and_shape(const ArrayInfo& array) {
  return fmt::format("{}[{}]", name_of(array.type), fmt::join(array.shape, ","));
}

}  // namespace lockstep::tools
