// `lockstep inspect`, `verify` and `diff`.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <lockstep/checkpoint_file.hpp>
#include <lockstep/error.hpp>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <set>

#include "commands.hpp"

namespace lockstep::tools {
namespace {

using Json = nlohmann::ordered_json;

bool is_folder(const std::string& path) {
  std::error_code left_to_the_reader;
  return std::filesystem::is_directory(path, left_to_the_reader);
}

/// Whether a file of a listed folder is gone, because a running job has pruned it since.
bool was_pruned(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::symlink_status(path, ignored).type() ==
         std::filesystem::file_type::not_found;
}

std::int64_t elements(const ArrayInfo& array) {
  return std::accumulate(array.shape.begin(), array.shape.end(), std::int64_t{1},
                         std::multiplies<>());
}

std::string type_and_shape(const ArrayInfo& array) {
  return fmt::format("{}[{}]", name_of(array.type), fmt::join(array.shape, ","));
}

Json summary_json(const CheckpointFile& file) {
  return {{"path", file.path()},
          {"format", "lockstep"},
          {"format_version", file.format_version()},
          {"step", file.step()},
          {"ranks", file.ranks()},
          {"library_version", file.library_version()},
          {"created", file.created()},
          {"bytes", file.bytes()}};
}

std::string summary_line(const CheckpointFile& file) {
  return fmt::format("{}: step {}, {} arrays, {:.1f} MB, saved {} by a team of {}", file.path(),
                     file.step(), file.arrays().size(), static_cast<double>(file.bytes()) / 1e6,
                     file.created(), file.ranks());
}

void print(const Json& json) {
  // A file name need not be UTF-8, which JSON must be.
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

void print_as_json(const CheckpointFile& file) {
  Json arrays = Json::array();
  for (const ArrayInfo& array : file.arrays()) {
    arrays.push_back({{"path", array.path},
                      {"type", name_of(array.type)},
                      {"shape", array.shape},
                      {"bytes", elements(array) * size_of(array.type)}});
  }
  Json json = summary_json(file);
  json["arrays"] = std::move(arrays);
  print(json);
}

void print_as_text(const CheckpointFile& file) {
  fmt::print("{}\nformat version {}, written by Lockstep {}\n\n", summary_line(file),
             file.format_version(), file.library_version());
  for (const ArrayInfo& array : file.arrays()) {
    fmt::print("{:<48} {}\n", array.path, type_and_shape(array));
  }
}

int inspect_folder(const std::string& folder, bool json) {
  int status = EXIT_SUCCESS;
  Json entries = Json::array();
  for (const std::string& path : list_checkpoints(folder)) {
    try {
      const CheckpointFile file(path);
      entries.push_back(summary_json(file));
      if (!json) fmt::print("{}\n", summary_line(file));
    } catch (const Error& error) {
      if (was_pruned(path)) continue;
      entries.push_back({{"path", path}, {"error", error.message()}});
      fmt::print(stderr, "{}\n", error.what());
      status = EXIT_FAILURE;
    }
  }
  if (json) {
    print({{"folder", folder}, {"checkpoints", entries}});
  } else if (entries.empty()) {
    fmt::print("{}: no checkpoints\n", folder);
  }
  return status;
}

/// How the contents of two arrays of one type and shape differ; empty if they do not.
std::string compare_contents(const CheckpointFile& a, const CheckpointFile& b,
                             const ArrayInfo& array) {
  const std::int64_t total = elements(array);
  const std::int64_t width = size_of(array.type);
  const std::int64_t piece = std::min<std::int64_t>(total, 1 << 18);
  std::vector<std::byte> from_a(piece * width);
  std::vector<std::byte> from_b(piece * width);
  std::int64_t differing = 0;
  std::int64_t first_differing = 0;
  for (std::int64_t first = 0; first < total; first += piece) {
    const std::int64_t count = std::min(piece, total - first);
    a.read(array.path, from_a.data(), first, count);
    b.read(array.path, from_b.data(), first, count);
    if (std::memcmp(from_a.data(), from_b.data(), count * width) == 0) continue;
    for (std::int64_t i = 0; i < count; ++i) {
      if (std::memcmp(&from_a[i * width], &from_b[i * width], width) == 0) continue;
      if (differing++ == 0) first_differing = first + i;
    }
  }
  if (differing == 0) return {};
  return fmt::format("{} of {} elements differ, first at {}", differing, total, first_differing);
}

std::string compare(const CheckpointFile& a, const CheckpointFile& b, const std::string& path) {
  const ArrayInfo* in_a = a.find(path);
  const ArrayInfo* in_b = b.find(path);
  if (in_a == nullptr) return "only in " + b.path();
  if (in_b == nullptr) return "only in " + a.path();
  if (in_a->type != in_b->type || in_a->shape != in_b->shape) {
    return fmt::format("{} against {}", type_and_shape(*in_a), type_and_shape(*in_b));
  }
  return compare_contents(a, b, *in_a);
}

void add_compared_paths(const CheckpointFile& file, std::set<std::string>& paths) {
  for (const ArrayInfo& array : file.arrays()) {
    for (const char* group : {"/parameters/", "/buffers/", "/optimizer/"}) {
      if (array.path.starts_with(group)) paths.insert(array.path);
    }
  }
}

}  // namespace

int inspect(const std::string& path, bool json) {
  if (is_folder(path)) return inspect_folder(path, json);
  const CheckpointFile file(path);
  json ? print_as_json(file) : print_as_text(file);
  return EXIT_SUCCESS;
}

int verify(const std::string& path) {
  const std::vector<std::string> files =
      is_folder(path) ? list_checkpoints(path) : std::vector{path};
  if (files.empty()) throw Error(ErrorCode::io, fmt::format("\"{}\" holds no checkpoint", path));
  int status = EXIT_SUCCESS;
  for (const std::string& file : files) {
    try {
      CheckpointFile(file).verify();
      fmt::print("{}: ok\n", file);
    } catch (const Error& error) {
      if (file != path && was_pruned(file)) {
        if (file == files.back() && status == EXIT_SUCCESS) return verify(path);
        continue;
      }
      fmt::print(stderr, "{}\n", error.what());
      status = EXIT_FAILURE;
    }
  }
  return status;
}

int diff(const std::string& first, const std::string& second) {
  const CheckpointFile a(first);
  const CheckpointFile b(second);
  std::set<std::string> paths;
  add_compared_paths(a, paths);
  add_compared_paths(b, paths);
  int differing = 0;
  for (const std::string& path : paths) {
    if (const std::string difference = compare(a, b, path); !difference.empty()) {
      fmt::print("{}: {}\n", path, difference);
      ++differing;
    }
  }
  if (differing > 0) {
    fmt::print("{} of {} arrays differ\n", differing, paths.size());
    return EXIT_FAILURE;
  }
  fmt::print("identical: {} arrays of parameters, buffers and optimizer state\n", paths.size());
  return EXIT_SUCCESS;
}

}  // namespace lockstep::tools
