#include "checkpoint/lzf.hpp"

#include <cstdint>
#include <cstring>
#include <span>

#include "checkpoint/hdf5.hpp"

namespace lockstep::detail {
namespace {

constexpr H5Z_filter_t lzf_id = 32000;

/// Each item starts with a byte whose top three bits are a length. With 0, the other five count the
/// literal bytes that follow. Otherwise they begin the distance back to output that is repeated.
/// Returns the size of the output, or 0 if the input is malformed.
std::size_t expand(std::span<const std::uint8_t> in, std::span<std::uint8_t> out) {
  std::size_t made = 0;
  for (std::size_t at = 0; at < in.size();) {
    const std::size_t low = in[at] & 31U;
    std::size_t length = in[at++] >> 5U;
    if (length == 0) {
      length = low + 1;
      if (length > in.size() - at || length > out.size() - made) return 0;
      std::memcpy(&out[made], &in[at], length);
      at += length;
      made += length;
      continue;
    }
    if (length == 7 && at < in.size()) length += in[at++];
    length += 2;
    if (at == in.size()) return 0;
    const std::size_t distance = (low << 8U) + in[at++] + 1;
    if (distance > made || length > out.size() - made) return 0;
    for (; length > 0; --length, ++made) out[made] = out[made - distance];
  }
  return made;
}

/// h5py's third parameter is the size of a chunk.
std::size_t lzf_filter(unsigned flags, std::size_t count, const unsigned* parameters,
                       std::size_t bytes, std::size_t* capacity, void** buffer) {
  if ((flags & H5Z_FLAG_REVERSE) == 0 || count < 3) return 0;
  const std::size_t chunk_bytes = parameters[2];
  void* const chunk = H5allocate_memory(chunk_bytes, false);
  if (chunk == nullptr) return 0;
  const std::size_t made = expand({static_cast<const std::uint8_t*>(*buffer), bytes},
                                  {static_cast<std::uint8_t*>(chunk), chunk_bytes});
  if (made != chunk_bytes) {
    H5free_memory(chunk);
    return 0;
  }
  H5free_memory(std::exchange(*buffer, chunk));
  *capacity = chunk_bytes;
  return made;
}

}  // namespace

LzfFilter::LzfFilter() {
  if (H5Zfilter_avail(lzf_id) > 0) return;
  const H5Z_class2_t filter = {.version = H5Z_CLASS_T_VERS,
                               .id = lzf_id,
                               .decoder_present = 1,
                               .name = "lzf",
                               .filter = lzf_filter};
  registered_ = H5Zregister(&filter) >= 0;
}

LzfFilter::~LzfFilter() {
  if (registered_) H5Zunregister(lzf_id);
}

}  // namespace lockstep::detail
