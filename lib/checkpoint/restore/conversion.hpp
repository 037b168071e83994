#pragma once

#include <lockstep/types.hpp>

namespace lockstep::detail::inline checkpoint {

/// Between any two floating-point types in host memory of any alignment.
void convert_floats(void* to, DType to_type, const void* from, DType from_type, std::int64_t count);

}  // namespace lockstep::detail::inline checkpoint
