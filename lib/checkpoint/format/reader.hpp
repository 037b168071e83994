#pragma once

#include "checkpoint/format/metadata.hpp"
#include "checkpoint/format/source.hpp"

namespace lockstep::detail::inline checkpoint {

/// Reads a checkpoint's data. It hands out no byte whose checksum it has not checked.
class Reader : public Source {
 public:
  Reader(File file, Metadata metadata) : file_(std::move(file)), metadata_(std::move(metadata)) {}

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }

  [[nodiscard]] const std::string& path() const override { return file_.path(); }
  [[nodiscard]] const std::vector<ArrayInfo>& arrays() const override { return metadata_.arrays; }
  void read(const ArrayInfo& array, void* data, std::int64_t first,
            std::int64_t count) const override;
  [[nodiscard]] bool concurrent() const override { return true; }

 private:
  /// Bytes from `begin` to `end` of an array, which are whole blocks.
  void read_blocks(const ArrayInfo& array, std::byte* data, std::int64_t begin,
                   std::int64_t end) const;

  File file_;
  Metadata metadata_;
};

}  // namespace lockstep::detail::inline checkpoint
