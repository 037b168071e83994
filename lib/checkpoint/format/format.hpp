// The vocabulary of checkpoint files, which docs/checkpoints.md describes.
#pragma once

#include <lockstep/checkpoint_file.hpp>

#include <optional>
#include <string_view>

#include "base/shape.hpp"

namespace lockstep::detail::inline checkpoint {

inline constexpr const char* format_name = "lockstep";
inline constexpr int current_format_version = 1;
/// One XXH3 for each block of each other array, in the order of their paths.
inline constexpr const char* checksums_path = "/checksums";
/// HDF5 has no bf16, so such an array is stored as u16, with this attribute set to "bf16".
inline constexpr const char* type_attribute = "dtype";

/// What a checkpoint says about how long it is to be kept. Both are optional attributes of the
/// file.
struct Labels {
  std::optional<double> score = {};  ///< Lower is better.
  bool permanent = false;            ///< Whether it is never pruned.
};

/// Where an array's bytes lie in a file, and where its checksums start among all.
struct Placement {
  std::int64_t offset = 0;
  std::int64_t first_checksum = 0;
};

inline std::int64_t byte_count(const ArrayInfo& array) {
  return element_count(array.shape) * size_of(array.type);
}

constexpr std::int64_t block_count(std::int64_t bytes) {
  return divide_up(bytes, checksum_block_bytes);
}

std::uint64_t checksum_of(const void* block, std::int64_t bytes);

/// The inverse of `encode_name`. Any other "%" stays as it is.
std::string decode_name(std::string_view encoded);

}  // namespace lockstep::detail::inline checkpoint
