#include "lzf.hpp"

#include <hdf5.h>

#include <algorithm>
#include <cstdint>
#include <span>

namespace train {
namespace {

constexpr H5Z_filter_t lzf_filter = 32000;

/// The number of bytes written, or 0 for a damaged stream. A control byte below 32 announces that
/// many literals, plus one. Any other has 3 bits of a length and 5 of a distance to copy from.
std::size_t expand(std::span<const std::uint8_t> in, std::span<std::uint8_t> out) {
  std::size_t done = 0;
  for (std::size_t at = 0; at < in.size();) {
    const std::size_t control = in[at++];
    if (control < 32) {
      const std::size_t length = control + 1;
      if (length > in.size() - at || length > out.size() - done) return 0;
      std::copy_n(&in[at], length, &out[done]);
      at += length;
      done += length;
      continue;
    }
    std::size_t length = (control >> 5) + 2;
    if (length == 9 && at < in.size()) length += in[at++];
    if (at == in.size()) return 0;
    const std::size_t distance = ((control & 31) << 8) + in[at++] + 1;
    if (distance > done || length > out.size() - done) return 0;
    // The two may overlap, which repeats a pattern.
    for (; length > 0; --length, ++done) out[done] = out[done - distance];
  }
  return done;
}

/// h5py's third parameter is the size of a chunk.
std::size_t run_filter(unsigned flags, std::size_t parameter_count, const unsigned* parameters,
                       std::size_t bytes, std::size_t* capacity, void** buffer) {
  if ((flags & H5Z_FLAG_REVERSE) == 0 || parameter_count < 3) return 0;
  const std::size_t chunk_bytes = parameters[2];
  void* chunk = H5allocate_memory(chunk_bytes, false);
  if (chunk == nullptr) return 0;
  const bool whole = expand({static_cast<const std::uint8_t*>(*buffer), bytes},
                            {static_cast<std::uint8_t*>(chunk), chunk_bytes}) == chunk_bytes;
  if (whole) {
    std::swap(*buffer, chunk);
    *capacity = chunk_bytes;
  }
  H5free_memory(chunk);
  return whole ? chunk_bytes : 0;
}

}  // namespace

void register_lzf_filter() {
  const H5Z_class2_t filter{.version = H5Z_CLASS_T_VERS,
                            .id = lzf_filter,
                            .decoder_present = 1,
                            .name = "lzf",
                            .filter = run_filter};
  H5Zregister(&filter);
}

}  // namespace train
