// The safetensors format. A file is the length of its header, the header in JSON, and the tensors
// back to back. A model in several files, its shards, has an index that says which has each tensor.
#pragma once

#include <map>
#include <span>

#include "checkpoint/format/file.hpp"
#include "checkpoint/format/source.hpp"

namespace lockstep::detail::inline checkpoint {

inline constexpr const char* safetensors_suffix = ".safetensors";
/// The index of "model.safetensors" is "model.safetensors.index.json".
inline constexpr const char* index_suffix = ".index.json";
/// The name that Hugging Face's loaders look for in a folder.
inline constexpr const char* default_safetensors_name = "model.safetensors";

struct HeaderEntry {
  std::string name;
  DType type = u8;
  Shape shape;
  std::int64_t offset = 0;  ///< From the start of the file.
  std::int64_t bytes = 0;
  std::string foreign_type = {};  ///< The file's name for a type that is no `DType`, or empty.
};

using HeaderMetadata = std::map<std::string, std::string>;

/// For each tensor's name, the path of its shard from the folder of the index.
using WeightMap = std::map<std::string, std::string>;

/// Whether a file of any name starts as a safetensors file does.
bool starts_like_safetensors(const File& file);

/// Throws `ErrorCode::corrupt` unless the tensors fill the rest of the file exactly.
std::vector<HeaderEntry> read_header(const File& file);
/// All of a file up to its first tensor, for tensors in this order. Their offsets are ignored.
std::string encode_header(std::span<const HeaderEntry> entries, const HeaderMetadata& metadata);

/// The text of an index, for `parse_index`.
std::string read_index(const File& file);
/// Throws `ErrorCode::corrupt`, naming `path`, unless every shard is within the index's folder.
WeightMap parse_index(const std::string& path, std::string_view text);
std::string encode_index(const WeightMap& shards, std::int64_t total_bytes);

}  // namespace lockstep::detail::inline checkpoint
