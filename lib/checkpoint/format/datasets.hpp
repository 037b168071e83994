#pragma once

#include <lockstep/checkpoint_file.hpp>

#include "checkpoint/format/hdf5.hpp"

namespace lockstep::detail {

struct Dataset {
  /// Numbers of a width that no `DType` has count as the next wider one.
  ArrayInfo array;
  bool numeric = false;  ///< Otherwise `array` has only its path.
  /// Whether the file holds the elements as memory does: in one piece, from `offset`.
  bool raw = false;
  std::int64_t offset = -1;  ///< -1 if no element was ever written.
};

/// Every dataset of a file from any source, in order of their paths. It reads no data, and refuses
/// absurd sizes and whatever would lead HDF5 to another file. Call it inside `with_hdf5`.
std::vector<Dataset> list_datasets(hid_t file);

}  // namespace lockstep::detail
