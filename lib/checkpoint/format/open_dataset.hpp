#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/format/hdf5.hpp"
#include "checkpoint/format/lzf.hpp"

namespace lockstep::detail::inline checkpoint {

/// A dataset whose every element is known to be stored and readable. HDF5 reports no error for the
/// others: it reads zeros for what was never written, or lies in a file that it cannot open.
/// Make and destroy it inside `with_hdf5`.
class OpenDataset {
 public:
  /// Throws an error that names what is missing. `depth` counts the virtual datasets that led here.
  OpenDataset(hid_t file, std::string path, int depth = 0);

  [[nodiscard]] Hid space() const { return {H5Dget_space(dataset_), "read a shape"}; }
  /// As `H5Dread`.
  void read(hid_t type, hid_t in_memory, hid_t in_file, void* data) const;

 private:
  /// A part of a virtual dataset.
  struct Mapping {
    Hid filled;  ///< The selection in the virtual dataset.
    Hid taken;   ///< The selection in the source.
    std::unique_ptr<OpenDataset> source;
    std::string name;
  };

  void check_filters(hid_t creation);
  void add_mapping(hid_t creation, std::size_t index, int depth);
  void require_no_holes() const;

  std::string path_;
  /// Registered only on demand, because removing a filter flushes all of the host's open files.
  std::optional<LzfFilter> lzf_;
  Hid dataset_;
  std::vector<Mapping> mappings_;
};

}  // namespace lockstep::detail::inline checkpoint
