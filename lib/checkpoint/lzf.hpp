#pragma once

namespace lockstep::detail {

/// While it lives, HDF5 can read what h5py wrote with `compression="lzf"`, a filter that h5py
/// carries and HDF5 does not. Make and destroy it inside `with_hdf5`.
class LzfFilter {
 public:
  LzfFilter();
  ~LzfFilter();
  LzfFilter(const LzfFilter&) = delete;
  LzfFilter& operator=(const LzfFilter&) = delete;

 private:
  bool registered_ = false;
};

}  // namespace lockstep::detail
