#pragma once

#include <hdf5.h>

namespace lockstep::detail::inline checkpoint {

constexpr H5Z_filter_t lzf_filter_id = 32000;

/// False if HDF5 refuses the filter, or the build has no liblzf.
bool register_lzf_filter();

/// While it lives, HDF5 can read what h5py wrote with `compression="lzf"`, a filter that h5py
/// carries and HDF5 does not. The host's own filter is left in place. Make and destroy it inside
/// `with_hdf5`.
class LzfFilter {
 public:
  LzfFilter() : registered_(H5Zfilter_avail(lzf_filter_id) <= 0 && register_lzf_filter()) {}
  ~LzfFilter() {
    if (registered_) H5Zunregister(lzf_filter_id);
  }
  LzfFilter(const LzfFilter&) = delete;
  LzfFilter& operator=(const LzfFilter&) = delete;

 private:
  bool registered_;
};

}  // namespace lockstep::detail::inline checkpoint
