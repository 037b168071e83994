#pragma once

#include "base/error.hpp"
#include "base/shape.hpp"
#include "checkpoint/format/source.hpp"

namespace lockstep::detail::inline checkpoint {

/// Collects the ways in which a file does not fit, to report them all in one error.
class Differences {
 public:
  void add(std::string line) {
    if (++count_ <= most_shown) text_ += "\n  " + std::move(line);
  }
  void add_unlike(const ArrayInfo& found, const ArrayInfo& wanted) {
    add(fmt::format("{} is {} in the file, and {} here", found.path,
                    describe(found.type, found.shape), describe(wanted.type, wanted.shape)));
  }

  void throw_if_any(const Source& source, std::string_view what, std::string_view remedy) const {
    if (count_ == 0) return;
    const std::string more =
        count_ > most_shown ? fmt::format("\n  and {} more", count_ - most_shown) : "";
    fail(ErrorCode::mismatch, "\"{}\" does not match {}:{}{}\n{}", source.path(), what, text_, more,
         remedy);
  }

 private:
  static constexpr int most_shown = 20;
  std::string text_;
  int count_ = 0;
};

}  // namespace lockstep::detail::inline checkpoint
