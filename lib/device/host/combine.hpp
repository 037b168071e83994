#pragma once

#include <lockstep/team.hpp>

#include <span>

namespace lockstep::detail::inline device {

/// Sets `result` to `terms[0] op terms[1] op ...`, from left to right; it may be one of them.
/// 16-bit floats are combined in f32, integers wrap around, and a NaN wins a minimum or maximum.
void combine(void* result, std::span<const void* const> terms, std::int64_t count, DType type,
             Op op);

}  // namespace lockstep::detail::inline device
