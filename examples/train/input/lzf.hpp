#pragma once

#include <hdf5.h>

namespace train {

constexpr H5Z_filter_t lzf_filter_id = 32000;

/// Lets HDF5 read what h5py writes with compression="lzf", for which it has no filter of its own.
/// Does nothing in a build without liblzf.
void register_lzf_filter();

}  // namespace train
