#pragma once

#include <lockstep/checkpoint_file.hpp>

#include <algorithm>
#include <span>

namespace lockstep::detail::inline checkpoint {

/// A dataset that cannot be loaded, or a link that leads nowhere.
struct Unreadable {
  std::string path;
  std::string reason;  ///< Follows the path in a sentence, as in "has the type bool".
  bool broken_link = false;
};

/// A file that arrays are loaded from. Any number of threads may read at once.
class Source {
 public:
  virtual ~Source() = default;

  [[nodiscard]] virtual const std::string& path() const = 0;
  /// In order of their paths.
  [[nodiscard]] virtual const std::vector<ArrayInfo>& arrays() const = 0;
  [[nodiscard]] virtual std::span<const Unreadable> unreadable() const { return {}; }
  /// Reads elements of one of `arrays()` into host memory, in the array's type.
  virtual void read(const ArrayInfo& array, void* data, std::int64_t first,
                    std::int64_t count) const = 0;
  /// Whether more threads read any faster.
  [[nodiscard]] virtual bool concurrent() const = 0;

  /// Null if there is no such array.
  [[nodiscard]] const ArrayInfo* find(const std::string& array_path) const {
    const auto found = std::ranges::lower_bound(arrays(), array_path, {}, &ArrayInfo::path);
    return found != arrays().end() && found->path == array_path ? &*found : nullptr;
  }
};

}  // namespace lockstep::detail::inline checkpoint
