#pragma once

#include <lockstep/checkpoint_file.hpp>

#include "checkpoint/format/hdf5.hpp"

namespace lockstep::detail::inline checkpoint {

struct Dataset {
  /// Numbers of a width that no `DType` has count as the next wider one.
  ArrayInfo array;
  /// Why it cannot be read, such as "has the type bool". If so, `array` has only its path.
  std::string obstacle;
  bool broken_link = false;  ///< Then it might also have been a group.
  /// Whether the file holds the elements as memory does: in one piece, from `offset`.
  bool raw = false;
  std::int64_t offset = -1;  ///< -1 if no element was ever written.
};

/// What to do with external links, external storage and virtual datasets. A checkpoint has none.
enum class OtherFiles { refuse, follow };

/// Every dataset of a file from any source, in order of their paths. It reads no data. Call it
/// inside `with_hdf5`.
std::vector<Dataset> list_datasets(hid_t file, OtherFiles other_files);

}  // namespace lockstep::detail::inline checkpoint
