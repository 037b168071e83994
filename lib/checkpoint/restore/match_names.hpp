// Which array of any HDF5 file goes into which tensor of a model, for `load_parameters`.
#pragma once

#include <lockstep/checkpoints.hpp>

#include "checkpoint/restore/loader.hpp"

namespace lockstep::detail::inline checkpoint {

struct NameMatch {
  std::vector<ReadItem> items;
  std::vector<std::string> missing;  ///< The names of the tensors that will not be loaded.
  /// The file's other tensors in the same group, and those of them that no name of the model fits
  /// in any group either.
  std::vector<const ArrayInfo*> extra, foreign;
  std::vector<std::string> warnings;
};

/// Matches by name within `options.group`, or else within the group that has most of the names. A
/// "." in a name also stands for a "/" between nested groups.
NameMatch match_names(const Source& source, const std::vector<TrackedArray>& arrays,
                      const LoadOptions& options);

/// Whether the shapes agree, apart from extents of 1: MATLAB stores a vector as a matrix.
bool same_squeezed_shape(const ArrayInfo& a, const ArrayInfo& b);

}  // namespace lockstep::detail::inline checkpoint
