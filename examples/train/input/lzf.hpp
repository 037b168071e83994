#pragma once

namespace train {

/// Lets HDF5 read what h5py writes with compression="lzf", for which it has no filter of its own.
void register_lzf_filter();

}  // namespace train
