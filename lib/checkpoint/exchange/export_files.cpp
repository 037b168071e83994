#include "checkpoint/exchange/export_files.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>
#include <set>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "checkpoint/exchange/safetensors_format.hpp"
#include "checkpoint/folder.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

/// The numbers in a shard's name have five digits.
constexpr std::size_t max_shards = 99'999;

/// Generation 0 has Hugging Face's usual names. Shards cannot all be replaced in one step, so those
/// of an export that finds these names taken get a letter too:
/// "model-00001-of-00003.b.safetensors".
std::string shard_name(const std::string& stem, std::size_t number, std::size_t count,
                       int generation) {
  const std::string letter =
      generation == 0 ? "" : fmt::format(".{}", static_cast<char>('a' + generation));
  return fmt::format("{}-{:05}-of-{:05}{}{}", stem, number, count, letter, safetensors_suffix);
}

}  // namespace

std::vector<std::string> entry_names(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) fail_io(error.value(), "list the folder", folder);
  return names;
}

std::optional<std::string> shard_stem(const std::string& name) {
  const std::string number = "[0-9][0-9][0-9][0-9][0-9]";
  for (const char* generation : {"", ".[b-z]"}) {
    const std::string pattern = "*-" + number + "-of-" + number + generation + safetensors_suffix;
    if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0)
      return name.substr(0, name.rfind('-', name.rfind("-of-") - 1));
  }
  return {};
}

ExportFiles::ExportFiles(const std::string& path, std::size_t files) {
  require(!path.empty(), "the path to export to is empty");
  if (files > max_shards)
    fail(ErrorCode::limit, "{} shards are more than the limit of {}", files, max_shards);
  const std::filesystem::path file =
      path.ends_with(safetensors_suffix) ? path : path_in(path, default_safetensors_name);
  const std::string name = file.filename();
  folder_ = file.has_parent_path() ? file.parent_path().string() : ".";
  stem_ = name.substr(0, name.rfind(safetensors_suffix));
  create_folder(folder_);

  std::random_device random;
  hidden_folder_ = path_in(folder_, fmt::format(".lockstep-export-{:016x}-{:08x}{:08x}",
                                                hash_text(stem_), random(), random()));
  if (mkdir(hidden_folder_.c_str(), 0777) != 0) {
    fail(ErrorCode::io, "cannot export to \"{}\": {}.", folder_,
         std::generic_category().message(errno));
  }
  try {
    claim_name();
    choose_names(files);
  } catch (...) {
    rmdir(hidden_folder_.c_str());
    throw;
  }
}

ExportFiles::~ExportFiles() {
  std::error_code left_to_the_next_export;
  std::filesystem::remove_all(hidden_folder_, left_to_the_next_export);
}

void ExportFiles::claim_name() {
  const std::string own = std::filesystem::path(hidden_folder_).filename();
  const std::string prefix = own.substr(0, own.rfind('-') + 1);
  for (const std::string& name : entry_names(folder_)) {
    std::error_code left_to_the_next_export;
    if (name != own && name.starts_with(prefix))
      std::filesystem::remove_all(path_in(folder_, name), left_to_the_next_export);
  }
}

void ExportFiles::choose_names(std::size_t files) {
  const std::string single = stem_ + safetensors_suffix;
  entry_name_ = files == 1 ? single : single + index_suffix;
  // Readers prefer a single file to an index, and an index must not outlive its shards.
  superseded_ = {files == 1 ? single + index_suffix : single};
  std::set<std::string> taken;
  for (const std::string& name : entry_names(folder_)) {
    if (shard_stem(name) == stem_) taken.insert(name);
  }
  superseded_.insert(superseded_.end(), taken.begin(), taken.end());
  if (files == 1) {
    names_ = {single};
    return;
  }
  for (int generation = 0; generation < 26; ++generation) {
    names_.clear();
    for (std::size_t i = 1; i <= files; ++i)
      names_.push_back(shard_name(stem_, i, files, generation));
    if (std::ranges::none_of(names_, [&](const auto& name) { return taken.contains(name); }))
      return;
  }
  fail(ErrorCode::io,
       "\"{}\" is full of the shards of exports that were killed. Remove those that \"{}\" does "
       "not list.",
       folder_, entry_name_);
}

File ExportFiles::create(const std::string& name) const {
  return {path_in(hidden_folder_, name), O_WRONLY | O_CREAT | O_EXCL};
}

void ExportFiles::move_into_place(const std::string& name) const {
  const std::string path = path_in(folder_, name);
  if (rename(path_in(hidden_folder_, name).c_str(), path.c_str()) == 0) return;
  if (errno != ENOENT) fail_io(errno, "give the name", path);
  fail(ErrorCode::io, "the files of this export were removed, as by a later export to \"{}\"",
       path);
}

void ExportFiles::sync() const { File(folder_, O_RDONLY | O_DIRECTORY).finish(); }

void ExportFiles::commit() {
  if (names_.size() > 1) {
    for (const std::string& name : names_) move_into_place(name);
    sync();
  }
  move_into_place(entry_name_);
  sync();
  for (const std::string& name : superseded_) {
    const std::string path = path_in(folder_, name);
    if (unlink(path.c_str()) != 0 && errno != ENOENT)
      fail_io(errno, "remove the earlier export's", path);
  }
  sync();
}

}  // namespace lockstep::detail::inline checkpoint
