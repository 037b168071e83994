#pragma once

#include <cstdint>

#include "device/device.hpp"

namespace lockstep::detail::inline device {

/// Copies without first reading `to` into the cache, which halves the memory traffic of a copy that
/// nobody reads soon. Other threads see it no later than this thread's next stores.
void copy_past_cache(void* to, const void* from, std::int64_t bytes);
/// The same for rows `first` up to `end`, of any alignment.
void copy_rows_past_cache(const RowCopy& rows, std::int64_t first, std::int64_t end);

}  // namespace lockstep::detail::inline device
