#pragma once

#include <filesystem>

#include "context.hpp"

namespace lockstep::bench {

/// A new folder inside --dir, the same on every rank, which is removed with this object.
class Scratch {
 public:
  /// Collective.
  explicit Scratch(Context& context);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
  bool owner_;
};

}  // namespace lockstep::bench
