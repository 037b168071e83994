#pragma once

#include <cstdint>

namespace lockstep::detail::inline device {

/// A list of (key, place) pairs, and the room to group it by key.
struct KeyGroups {
  std::int64_t* keys;
  std::int64_t* places;
  std::int64_t* sorted_keys;
  std::int64_t* sorted_places;
  std::int64_t* distinct_keys;
  std::int64_t* starts;    ///< Where each distinct key begins in the sorted list.
  std::int64_t* distinct;  ///< Their number.
};

}  // namespace lockstep::detail::inline device
