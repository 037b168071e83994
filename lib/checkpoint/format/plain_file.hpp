#pragma once

#include "checkpoint/format/source.hpp"

namespace lockstep::detail::inline checkpoint {

/// The numeric datasets of any HDF5 file, however they are stored.
class PlainFile : public Source {
 public:
  explicit PlainFile(std::string path);
  ~PlainFile() override;
  PlainFile(const PlainFile&) = delete;
  PlainFile& operator=(const PlainFile&) = delete;

  [[nodiscard]] const std::string& path() const override { return path_; }
  [[nodiscard]] const std::vector<ArrayInfo>& arrays() const override { return arrays_; }
  [[nodiscard]] std::span<const Unreadable> unreadable() const override { return unreadable_; }
  /// Throws unless the whole array is stored, since HDF5 would read zeros for what is missing.
  void read(const ArrayInfo& array, void* data, std::int64_t first,
            std::int64_t count) const override;
  [[nodiscard]] bool concurrent() const override { return false; }

 private:
  struct Handles;

  std::string path_;
  std::vector<ArrayInfo> arrays_;
  std::vector<Unreadable> unreadable_;
  std::unique_ptr<Handles> handles_;
};

}  // namespace lockstep::detail::inline checkpoint
