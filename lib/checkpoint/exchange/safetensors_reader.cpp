#include "checkpoint/exchange/safetensors_reader.hpp"

#include <filesystem>
#include <set>

#include "base/hash.hpp"
#include "checkpoint/exchange/export_files.hpp"
#include "checkpoint/exchange/safetensors_format.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/format/damage.hpp"
#include "checkpoint/format/format.hpp"
#include "checkpoint/shared_folder.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// Open files, by their names in the index.
using Shards = std::map<std::string, File>;

class SafetensorsReader : public Source {
 public:
  /// With an index, it has only the tensors that the index lists, each from the shard named there.
  SafetensorsReader(std::string path, Shards shards, const std::optional<WeightMap>& index)
      : path_(std::move(path)), shards_(std::move(shards)) {
    WeightMap unseen = index.value_or(WeightMap());
    for (const auto& [shard, file] : shards_) {
      for (const HeaderEntry& entry : read_header(file)) {
        if (index) {
          const auto listed = unseen.find(entry.name);
          if (listed == unseen.end() || listed->second != shard) continue;
          unseen.erase(listed);
        }
        add(entry, file);
      }
    }
    if (!unseen.empty()) {
      fail_damaged(path_, fmt::format("it lists \"{:.200}\" in \"{}\", which has no such tensor",
                                      unseen.begin()->first, unseen.begin()->second));
    }
    std::ranges::sort(arrays_, {}, &ArrayInfo::path);
  }

  [[nodiscard]] const std::string& path() const override { return path_; }
  [[nodiscard]] const std::vector<ArrayInfo>& arrays() const override { return arrays_; }
  [[nodiscard]] std::span<const Unreadable> unreadable() const override { return unreadable_; }
  [[nodiscard]] bool concurrent() const override { return true; }

  void read(const ArrayInfo& array, void* data, std::int64_t first,
            std::int64_t count) const override {
    const auto [file, offset] = places_.at(array.path);
    const std::int64_t width = size_of(array.type);
    file->read(data, count * width, offset + (first * width));
  }

  /// A hash of the tensors' names, types, shapes and places.
  [[nodiscard]] std::uint64_t layout_hash() const { return layout_hash_; }

 private:
  void add(const HeaderEntry& entry, const File& file) {
    const std::string path = "/" + encode_name(entry.name);
    layout_hash_ =
        hash_text(fmt::format("{} {} {}", path, describe(entry.type, entry.shape), entry.offset),
                  layout_hash_);
    if (entry.foreign_type.empty()) {
      arrays_.push_back({path, entry.type, entry.shape});
      places_[path] = {&file, entry.offset};
    } else {
      unreadable_.push_back({path, "has the type " + entry.foreign_type});
    }
  }

  std::string path_;
  Shards shards_;
  std::vector<ArrayInfo> arrays_;
  std::vector<Unreadable> unreadable_;
  std::map<std::string, std::pair<const File*, std::int64_t>> places_;
  std::uint64_t layout_hash_ = 0;
};

bool names_an_index(const std::string& path) { return path.ends_with(".json"); }

/// The file itself or else its index, or nothing. The file is tried again last, because an export
/// of one file may just have replaced one in shards.
std::string file_or_index(const std::string& path) {
  for (const std::string& candidate : {path, path + index_suffix, path}) {
    std::error_code left_to_the_reader;
    if (std::filesystem::exists(candidate, left_to_the_reader)) return candidate;
  }
  return {};
}

std::string only_model_in(const std::string& folder) {
  if (std::string usual = file_or_index(path_in(folder, default_safetensors_name)); !usual.empty())
    return usual;
  std::set<std::string> models;
  for (const std::string& name : entry_names(folder)) {
    if (name.starts_with('.') || shard_stem(name)) continue;
    if (name.ends_with(safetensors_suffix)) models.insert(name);
    if (name.ends_with(std::string(safetensors_suffix) + index_suffix))
      models.insert(name.substr(0, name.rfind(index_suffix)));
  }
  if (models.size() > 1) {
    fail(ErrorCode::io, "\"{}\" holds several models, such as \"{}\" and \"{}\". Name one of them.",
         folder, *models.begin(), *models.rbegin());
  }
  return models.empty() ? "" : file_or_index(path_in(folder, *models.begin()));
}

/// The safetensors file or the index that `path` stands for, or nothing.
std::string find_safetensors(const std::string& path) {
  std::error_code left_to_the_reader;
  if (std::filesystem::is_directory(path, left_to_the_reader))
    return list_checkpoints(path).empty() ? only_model_in(path) : "";
  if (path.ends_with(safetensors_suffix)) return file_or_index(path);
  const File file = File::to_read(path);
  return names_an_index(path) || starts_like_safetensors(file) ? path : "";
}

/// Collective.
std::unique_ptr<Source> open_file_or_shards(Agreement& agreement, const std::string& path) {
  std::optional<WeightMap> index;
  Shards shards;
  if (names_an_index(path)) {
    std::string text;
    agreement.agree([&] {
      if (agreement.rank() == 0) text = read_index(File::to_read(path));
    });
    text = agreement.broadcast(text, 0);
    agreement.agree([&] { index = parse_index(path, text); });
    const std::string folder = std::filesystem::path(path).parent_path();
    for (const auto& [tensor, shard] : *index) {
      if (!shards.contains(shard))
        shards[shard] = open_shared_file(agreement, path_in(folder, shard));
    }
  } else {
    shards[path] = open_shared_file(agreement, path);
  }
  std::unique_ptr<SafetensorsReader> reader;
  agreement.agree(
      [&] { reader = std::make_unique<SafetensorsReader>(path, std::move(shards), index); });
  agreement.require_same(fmt::format("the tensors in \"{}\"", path),
                         fmt::format("layout {:016x}", reader->layout_hash()),
                         "Every node must see the same file.");
  return reader;
}

}  // namespace

std::unique_ptr<Source> open_safetensors(Agreement& agreement, const std::string& path) {
  std::unique_ptr<Source> source;
  retry_while_pruned(path, [&] {
    source.reset();
    std::string found;
    agreement.agree([&] {
      if (agreement.rank() == 0) found = find_safetensors(path);
    });
    found = agreement.broadcast(found, 0);
    if (found.empty()) return true;

    // The format has no checksums, so nothing else would show that ranks opened different exports.
    std::optional<FileWatch> watch;
    agreement.agree([&] {
      if (agreement.rank() == 0) watch.emplace(found);
    });
    const auto replaced = [&] {
      return agreement.allreduce(watch && watch->changed() ? 1 : 0, MPI_MAX) != 0;
    };
    try {
      source = open_file_or_shards(agreement, found);
    } catch (const Error&) {
      if (agreement.monitor().failed() || !replaced()) throw;
      return false;
    }
    return !replaced();
  });
  return source;
}

}  // namespace lockstep::detail::inline checkpoint
