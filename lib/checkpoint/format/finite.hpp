#pragma once

#include <lockstep/types.hpp>

#include <cstdint>

namespace lockstep::detail::inline checkpoint {

/// Whether host memory of any alignment holds no NaN and no infinity. Integers are always finite.
bool all_finite(const void* data, std::int64_t bytes, DType type);

}  // namespace lockstep::detail::inline checkpoint
