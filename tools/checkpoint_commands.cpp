// `lockstep inspect` and `verify`.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <lockstep/checkpoint_file.hpp>
#include <lockstep/error.hpp>

#include <cmath>
#include <cstdlib>
#include <filesystem>

#include "array_text.hpp"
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

Json summary_json(const CheckpointFile& file) {
  Json json = {{"path", file.path()},
               {"format", "lockstep"},
               {"format_version", file.format_version()},
               {"step", file.step()},
               {"ranks", file.ranks()},
               {"library_version", file.library_version()},
               {"created", file.created()},
               {"bytes", file.bytes()}};
  if (std::isfinite(file.score())) json["score"] = file.score();
  return json;
}

std::string summary_line(const CheckpointFile& file) {
  const std::string score =
      std::isnan(file.score()) ? "" : fmt::format(", score {:.6g}", file.score());
  return fmt::format("{}: step {}{}, {} arrays, {:.1f} MB, saved {} by a team of {}", file.path(),
                     file.step(), score, file.arrays().size(),
                     static_cast<double>(file.bytes()) / 1e6, file.created(), file.ranks());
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

}  // namespace lockstep::tools
