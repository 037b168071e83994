#pragma once

#include <cstdint>

namespace lockstep::detail::inline device {

/// Copies without first reading `to` into the cache, which halves the memory traffic of a copy that
/// nobody reads soon. Other threads see it no later than this thread's next stores.
void copy_past_cache(void* to, const void* from, std::int64_t bytes);

}  // namespace lockstep::detail::inline device
