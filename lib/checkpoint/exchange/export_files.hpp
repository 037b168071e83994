// The names of an export's files, and how they replace those of an earlier export.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/format/file.hpp"

namespace lockstep::detail::inline checkpoint {

/// The names of all that a folder holds.
std::vector<std::string> entry_names(const std::string& folder);

/// "model" for the name of a shard, such as "model-00001-of-00003.safetensors".
std::optional<std::string> shard_stem(const std::string& name);

/// The files of one export. They are written in a hidden folder, and `commit` moves them into
/// place, so that a reader finds either the earlier export or this one, whole, at any moment.
///
/// A new export removes the hidden folders of earlier ones with its name. That clears up after a
/// killed export, and makes one that is still running fail before it can mix its files in.
class ExportFiles {
 public:
  /// `path` ends in ".safetensors", or is a folder. More than one file means shards and an index.
  ExportFiles(const std::string& path, std::size_t files);
  ~ExportFiles();
  ExportFiles(const ExportFiles&) = delete;
  ExportFiles& operator=(const ExportFiles&) = delete;

  /// The final names of the files that hold tensors.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  /// The file that readers start from: the index, or else the only file.
  [[nodiscard]] const std::string& entry_name() const { return entry_name_; }

  /// Creates the file that will have one of those names. The caller writes and finishes it.
  [[nodiscard]] File create(const std::string& name) const;
  void commit();

 private:
  void claim_name();
  void choose_names(std::size_t files);
  void move_into_place(const std::string& name) const;
  void sync() const;

  std::string folder_;
  std::string stem_;  ///< The export's name, without ".safetensors".
  std::string hidden_folder_;
  std::vector<std::string> names_;
  std::string entry_name_;
  std::vector<std::string> superseded_;  ///< To be removed after the commit, in this order.
};

}  // namespace lockstep::detail::inline checkpoint
