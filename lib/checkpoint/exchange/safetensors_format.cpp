#include "checkpoint/exchange/safetensors_format.hpp"

#include <nlohmann/json.hpp>

#include <array>
#include <cstring>
#include <filesystem>
#include <unordered_set>

#include "base/shape.hpp"
#include "checkpoint/format/damage.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t length_bytes = 8;
/// The format's own limit for a header, which serves for an index too.
constexpr std::int64_t max_json_bytes = 100'000'000;
constexpr const char* metadata_key = "__metadata__";

/// A type is written under its first name here. Lockstep holds booleans as u8.
constexpr auto safetensors_types =
    std::to_array<std::pair<std::string_view, DType>>({{"F16", f16},
                                                       {"BF16", bf16},
                                                       {"F32", f32},
                                                       {"F64", f64},
                                                       {"I8", i8},
                                                       {"U8", u8},
                                                       {"I16", i16},
                                                       {"U16", u16},
                                                       {"I32", i32},
                                                       {"U32", u32},
                                                       {"I64", i64},
                                                       {"U64", u64},
                                                       {"BOOL", u8}});

/// A first pass over JSON that builds nothing. It refuses a key that appears twice, of which the
/// parser would keep one in silence, and text whose tree would take gigabytes.
class JsonScreen final : public nlohmann::json_sax<Json> {
 public:
  explicit JsonScreen(std::string_view what) : what_(what) {}

  bool null() override { return count_value(); }
  bool boolean(bool) override { return count_value(); }
  bool number_integer(number_integer_t) override { return count_value(); }
  bool number_unsigned(number_unsigned_t) override { return count_value(); }
  bool number_float(number_float_t, const string_t&) override { return count_value(); }
  bool string(string_t&) override { return count_value(); }
  bool binary(binary_t&) override { return count_value(); }
  bool start_object(std::size_t) override { return descend(); }
  bool start_array(std::size_t) override { return descend(); }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }

  bool key(string_t& name) override {
    if (keys_.back().insert(name).second) return true;
    fail(ErrorCode::corrupt, "{} has \"{:.200}\" twice", what_, name);
  }

  bool parse_error(std::size_t, const std::string&, const Json::exception& error) override {
    // The parser's message starts with its own error number, and may end with binary data.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);
    fail(ErrorCode::corrupt, "{} is not JSON: {}", what_,
         reason.substr(0, std::min<std::size_t>(reason.find("; last read"), 200)));
  }

 private:
  static constexpr std::int64_t max_values = 4'000'000;
  static constexpr std::size_t max_depth = 32;

  bool count_value() {
    if (++values_ <= max_values) return true;
    fail(ErrorCode::corrupt, "{} has more than {} values", what_, max_values);
  }
  bool descend() {
    if (keys_.size() == max_depth)
      fail(ErrorCode::corrupt, "{} is nested more than {} deep", what_, max_depth);
    keys_.emplace_back();
    return count_value();
  }
  bool ascend() {
    keys_.pop_back();
    return true;
  }

  std::string_view what_;
  std::int64_t values_ = 0;
  std::vector<std::unordered_set<std::string>> keys_;  ///< One set for each open level.
};

Json parse_object(std::string_view text, std::string_view what) {
  JsonScreen screen(what);
  Json::sax_parse(text, &screen);
  Json json = Json::parse(text);
  if (!json.is_object()) fail(ErrorCode::corrupt, "{} is not a JSON object", what);
  return json;
}

std::string dump_json(const Json& json, int indent) {
  try {
    return json.dump(indent);
  } catch (const Json::type_error&) {
    fail(ErrorCode::invalid_argument, "the names of exported tensors and shards must be UTF-8");
  }
}

std::string read_text(const File& file, std::int64_t offset, std::int64_t bytes) {
  std::string text(bytes, '\0');
  file.read(text.data(), bytes, offset);
  return text;
}

std::vector<std::int64_t> whole_numbers(const Json& tensor, const char* key) {
  const auto is_whole = [](const Json& number) {
    return number.is_number_unsigned() && number.get<std::uint64_t>() <= INT64_MAX;
  };
  const auto list = tensor.find(key);
  require(
      list != tensor.end() && list->is_array() && std::all_of(list->begin(), list->end(), is_whole),
      "its \"{}\" must be a list of whole numbers, from 0 up", key);
  return list->get<std::vector<std::int64_t>>();
}

/// The offset that it returns counts from the end of the header.
HeaderEntry parse_entry(const std::string& name, const Json& tensor) {
  const auto dtype = tensor.find("dtype");
  require(dtype != tensor.end() && dtype->is_string() && !dtype->get<std::string>().empty(),
          "it has no \"dtype\"");
  const std::vector<std::int64_t> offsets = whole_numbers(tensor, "data_offsets");
  require(offsets.size() == 2 && offsets[0] <= offsets[1],
          "its \"data_offsets\" must be a start and an end");
  HeaderEntry entry{.name = name,
                    .shape = whole_numbers(tensor, "shape"),
                    .offset = offsets[0],
                    .bytes = offsets[1] - offsets[0]};
  const std::int64_t count = element_count(entry.shape);
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* known = std::ranges::find_if(
      safetensors_types, [&](const auto& type) { return type.first == type_name; });
  if (known == safetensors_types.end()) {
    entry.foreign_type = fmt::format("{:.40}", type_name);
    return entry;
  }
  entry.type = known->second;
  require(entry.bytes == count * size_of(entry.type), "it has {} bytes, where {} takes {}",
          entry.bytes, describe(entry.type, entry.shape), count * size_of(entry.type));
  return entry;
}

std::vector<HeaderEntry> parse_entries(std::string_view text) {
  const Json header = parse_object(text, "its header");
  std::vector<HeaderEntry> entries;
  for (auto tensor = header.begin(); tensor != header.end(); ++tensor) {
    if (tensor.key() == metadata_key) continue;
    try {
      entries.push_back(parse_entry(tensor.key(), *tensor));
    } catch (const Error& error) {
      fail(ErrorCode::corrupt, "the tensor \"{:.200}\": {}", tensor.key(), error.message());
    }
  }
  return entries;
}

/// Sorts the entries by their place in the file.
void require_exact_cover(std::vector<HeaderEntry>& entries, std::int64_t data_bytes) {
  std::ranges::sort(entries, {},
                    [](const HeaderEntry& entry) { return std::pair(entry.offset, entry.bytes); });
  std::int64_t end = 0;
  for (const HeaderEntry& entry : entries) {
    if (entry.offset != end) {
      fail(ErrorCode::corrupt, "the tensor \"{:.200}\" {}", entry.name,
           entry.offset < end ? "overlaps the one before it" : "follows bytes that no tensor has");
    }
    end += entry.bytes;
  }
  if (end != data_bytes) {
    fail(ErrorCode::corrupt, "its tensors take {} bytes, and {} follow the header.{}", end,
         data_bytes, end > data_bytes ? " Was its download or copy cut short?" : "");
  }
}

std::int64_t header_length(const File& file) {
  const std::string start = read_text(file, 0, std::min<std::int64_t>(file.size(), 32));
  if (start.starts_with("version https://git-lfs")) {
    fail_damaged(file.path(),
                 "it is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.");
  }
  if (std::ssize(start) < length_bytes)
    fail_damaged(file.path(), fmt::format("it has only {} bytes", start.size()));
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (length > max_json_bytes) {
    fail_damaged(file.path(),
                 fmt::format("it is not a safetensors file: its header would take {} bytes, and "
                             "the format allows {}",
                             length, max_json_bytes));
  }
  if (length_bytes + static_cast<std::int64_t>(length) > file.size())
    fail_damaged(file.path(), "it ends inside its header. Was its download or copy cut short?");
  return static_cast<std::int64_t>(length);
}

bool stays_in_folder(const std::string& shard) {
  const std::filesystem::path path(shard);
  return !shard.empty() && shard.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

bool starts_like_safetensors(const File& file) {
  // The upper half of the header's length is zero, and the header is an object.
  return file.size() > length_bytes && read_text(file, 4, 5) == std::string_view("\0\0\0\0{", 5);
}

std::vector<HeaderEntry> read_header(const File& file) {
  const std::int64_t length = header_length(file);
  const std::string text = read_text(file, length_bytes, length);
  std::vector<HeaderEntry> entries;
  naming_file(file.path(), [&] {
    entries = parse_entries(text);
    require_exact_cover(entries, file.size() - length_bytes - length);
  });
  for (HeaderEntry& entry : entries) entry.offset += length_bytes + length;
  return entries;
}

std::string encode_header(std::span<const HeaderEntry> entries, const HeaderMetadata& metadata) {
  Json header = {{metadata_key, metadata}};
  std::int64_t offset = 0;
  for (const HeaderEntry& entry : entries) {
    require(!header.contains(entry.name), "safetensors cannot hold {} named \"{}\"",
            entry.name == metadata_key ? "a tensor" : "two tensors", entry.name);
    const auto* type = std::ranges::find(safetensors_types, entry.type,
                                         &std::pair<std::string_view, DType>::second);
    header[entry.name] = {{"dtype", type->first},
                          {"shape", entry.shape},
                          {"data_offsets", {offset, offset + entry.bytes}}};
    offset += entry.bytes;
  }
  std::string text = dump_json(header, -1);
  // Readers map the file, and need the first tensor to be aligned.
  const std::int64_t length = round_up(std::ssize(text), 8);
  if (length > max_json_bytes) {
    fail(ErrorCode::limit, "a header of {} bytes is too long for safetensors. Export in shards.",
         length);
  }
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + text;
}

std::string read_index(const File& file) {
  if (file.size() > max_json_bytes)
    fail_damaged(file.path(), fmt::format("an index has at most {} bytes", max_json_bytes));
  return read_text(file, 0, file.size());
}

WeightMap parse_index(const std::string& path, std::string_view text) {
  WeightMap shards;
  naming_file(path, [&] {
    const Json index = parse_object(text, "the index");
    const auto map = index.find("weight_map");
    if (map == index.end() || !map->is_object())
      fail(ErrorCode::corrupt, "it has no \"weight_map\", as the index of a sharded model must");
    for (auto shard = map->begin(); shard != map->end(); ++shard) {
      if (!shard->is_string() || !stays_in_folder(shard->get<std::string>())) {
        fail(ErrorCode::corrupt, "the shard of \"{:.200}\" must be a file in the index's folder",
             shard.key());
      }
      shards.emplace(shard.key(), shard->get<std::string>());
    }
  });
  return shards;
}

std::string encode_index(const WeightMap& shards, std::int64_t total_bytes) {
  return dump_json({{"metadata", {{"total_size", total_bytes}}}, {"weight_map", shards}}, 2) + "\n";
}

}  // namespace lockstep::detail::inline checkpoint
