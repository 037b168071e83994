#include "checkpoint/format/lzf.hpp"

#include <utility>

// Only Debian's copy of this header declares C linkage itself.
extern "C" {
#include <lzf.h>
}

namespace lockstep::detail::inline checkpoint {
namespace {

/// h5py's third parameter is the size of a chunk. liblzf reads a byte even of an empty input.
std::size_t expand_chunk(unsigned flags, std::size_t parameter_count, const unsigned* parameters,
                         std::size_t bytes, std::size_t* capacity, void** buffer) {
  if ((flags & H5Z_FLAG_REVERSE) == 0 || parameter_count < 3 || bytes == 0) return 0;
  const unsigned chunk_bytes = parameters[2];
  void* chunk = H5allocate_memory(chunk_bytes, false);
  if (chunk == nullptr) return 0;
  const bool whole = lzf_decompress(*buffer, bytes, chunk, chunk_bytes) == chunk_bytes;
  if (whole) {
    std::swap(*buffer, chunk);
    *capacity = chunk_bytes;
  }
  H5free_memory(chunk);
  return whole ? chunk_bytes : 0;
}

}  // namespace

bool register_lzf_filter() {
  const H5Z_class2_t filter{.version = H5Z_CLASS_T_VERS,
                            .id = lzf_filter_id,
                            .decoder_present = 1,
                            .name = "lzf",
                            .filter = expand_chunk};
  return H5Zregister(&filter) >= 0;
}

}  // namespace lockstep::detail::inline checkpoint
